"""Stores tiny runs of the present format under tests/stored_runs, and records what each does.

    python scripts/tools/store_runs.py [NAME ...]

Run it when the format version rises, or after adding a case. It never replaces a stored run, since later releases
must open that. Each NAME.json holds a run's command, its actions on fixed observations, and the figures of
its next updates. With a release's source first on PYTHONPATH, it adds the named cases to that release's format.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy
from gymnasium import spaces

import rltrain
from rltrain.runs.migrations.upgrade import FORMAT_VERSION

STORED = Path(__file__).resolve().parents[2] / "tests" / "stored_runs"
STEPS, MORE_STEPS, OBSERVATIONS = 32, 32, 6

TINY = f"total_steps={STEPS} network.hidden=[4] eval.every=32 eval.episodes=1 eval.max_steps=20 threads=1 device=cpu"
ON_POLICY = "algo.horizon=8 env.num_envs=2"
OFF_POLICY = "algo.warmup_steps=16 algo.batch_size=4 algo.buffer_size=64"
NOISE = "env=stored_envs:Noise env.backend=sync env.kwargs.observation="
UNLIKE = "env=stored_envs:Unlike env.backend=sync wrappers=mujoco"
DEMONSTRATIONS = "algo.epochs=2 algo.discriminator_hidden=[4] algo.demonstrations=datasets/"
MEMORY = "network.memory={size:4,action_embedding:2,sequence_length:2,burn_in:1}"
OFFLINE = f"{NOISE}body env.kwargs.action=box wrappers=mujoco algo.demonstrations=datasets/sac_dict-v0 algo.horizon=8"
RUNS = {
    "ppo": f"algo=ppo env=HalfCheetah {ON_POLICY}",
    "ppo_subclass": f"algo=ppo algo.kind=stored_algorithms:Shrinking algo.shrink_coef=0.3 env=Pendulum {ON_POLICY}",
    "a2c_lstm": f"algo=a2c env=CartPole network=lstm network.memory.size=4 {ON_POLICY}",
    "sil": f"algo=sil env=CartPole algo.buffer_size=64 {ON_POLICY}",
    "rainbow": f"algo=rainbow env=CartPole algo.atoms=5 {OFF_POLICY}",
    "c51_fitted": f"algo=c51 env=CartPole preset=none algo.atoms=5 {OFF_POLICY}",
    "td3": f"algo=td3 env=Pendulum algo.noise=ou {OFF_POLICY}",
    "sac": f"algo=sac env=Pendulum {OFF_POLICY}",
    "seac": f"algo=seac env=simple_spread {ON_POLICY}",
    "mappo": f"algo=mappo env=simple_spread {ON_POLICY}",
    "a2c_cnn": f"algo=a2c {NOISE}robot env.kwargs.action=box wrappers=mujoco {ON_POLICY}",
    "ppo_atari": f"algo=ppo env=Pong wrappers.grey_resize.size=16 network=mlp {ON_POLICY}",
    "dqn_frames": f"algo=dqn {NOISE}screen wrappers.frame_stack.frames=2 network=mlp algo.n_step=2 {OFF_POLICY} "
    "algo.buffer_size=24 algo.prioritized=true",
    "sac_dict": f"algo=sac {NOISE}body env.kwargs.action=box wrappers=mujoco {OFF_POLICY}",
    "ddpg_own_encoder": f"algo=ddpg {NOISE}robot env.kwargs.action=box network=stored_networks:Encoder {OFF_POLICY}",
    "ppo_masks": f"algo=ppo {NOISE}body env.kwargs.action=multi env.kwargs.mask=info network=gru "
    f"network.memory.size=4 algo.lr_schedule=adaptive {ON_POLICY}",
    "sac_masks": f"algo=sac {NOISE}body env.kwargs.mask=observation algo.learn_alpha=false {OFF_POLICY}",
    "mappo_unlike": f"algo=mappo {UNLIKE} algo.critic=state {ON_POLICY}",
    "iac_unlike": f"algo=iac {UNLIKE} algo.gsde=true {ON_POLICY}",
    "gail": f"algo=gail {NOISE}body env.kwargs.action=box wrappers=mujoco {DEMONSTRATIONS}sac_dict-v0 {ON_POLICY}",
    "gail_view": f"algo=gail {NOISE}body wrappers=mujoco algo.observation_key=view algo.use_actions=false "
    f"{DEMONSTRATIONS}sac_dict-v0 {ON_POLICY}",
    "ppo_simulator": f"algo=ppo env=stored_envs:Batched log.info={{size:sum}} eval.metric=info/size {ON_POLICY}",
    "td3_hindsight": f"algo=td3 env=stored_envs:Goals algo.her=true network.actor_keys=[desired_goal] {OFF_POLICY}",
    "tqc": f"algo=tqc env=Pendulum algo.quantiles=3 {OFF_POLICY}",
    "flashsac": f"algo=flashsac env=Pendulum algo.atoms=5 {OFF_POLICY}",
    "crossq": f"algo=crossq env=Pendulum algo.critic_hidden=[4] algo.batch_norm_warmup=24 {OFF_POLICY}",
    "td7": f"algo=td7 env=Pendulum env.max_episode_steps=10 algo.policy_checkpoints=true algo.embedding_size=4 "
    f"algo.target_every=6 {OFF_POLICY}",
    "qrdqn_lstm": f"algo=qrdqn env=CartPole network=lstm {MEMORY} algo.quantiles=3 {OFF_POLICY}",
    "pqn": f"algo=pqn env=CartPole algo.batch_size=8 {ON_POLICY}",
    "qmix_gru": f"algo=qmix env=simple_spread network=gru {MEMORY} algo.mixing_width=4 algo.hypernetwork_hidden=[] "
    f"algo.updates_per_step=0.5 {ON_POLICY} {OFF_POLICY}",
    "ppo_game": f"algo=ppo env=classic/tictactoe env.opponents=[self,past] network=gru {MEMORY} {ON_POLICY}",
    "dqn_game": f"algo=dqn env=classic/tictactoe env.num_envs=2 {OFF_POLICY}",
    "ppo_teacher_limit": f"algo=ppo env=stored_envs:Batched algo.teacher=random constraints.size=1 {ON_POLICY}",
    "distill": f"algo=distill env=CartPole algo.teacher=random {ON_POLICY}",
    "td3bc": f"algo=td3bc {OFFLINE}",
    "bc": f"algo=bc {OFFLINE}",
    "iql": f"algo=iql {OFFLINE}",
}
# Each is left unfinished, as `first` says, for a later release to continue with the rest of its command.
SWEPT = f"-m algo=a2c env=CartPole env.backend=sync {ON_POLICY} {TINY}"
SWEEPS = {
    "grid": {"command": f"{SWEPT} seed=0,1", "first": "stop_at_step=16"},
    "search": {
        "command": f"{SWEPT} algo.lr=tag(log,interval(1e-4,1e-2)) search.seeds=1 search.trials=3",
        "first": "search.trials=2",
    },
}


def command(line, codes=(0,)):
    code = subprocess.run([sys.executable, "-m", "rltrain", *line.split()]).returncode
    if code not in codes:
        sys.exit(f"rltrain {line} ended with code {code}.")


def plain(value):
    """Return the value as JSON would hold it."""
    return json.loads(json.dumps(value, default=lambda array: array.tolist()))


def fixed_inputs(policy):
    """Yield the same arguments for `policy.act` on every call."""
    from stored_envs import draw

    described = policy._spaces
    generator = np.random.RandomState(0)
    for _ in range(OBSERVATIONS):
        observations = [draw(space, generator) for space in described.observation_spaces]
        if described.layout == "named":
            yield dict(zip(described.agents, observations)), None
        elif described.masked:
            yield (
                observations[0],
                {"action_mask": generator.randint(2, size=spaces.flatdim(described.action_spaces[0]))},
            )
        else:
            yield observations[0], None


def actions(run, inputs):
    by_mode = {}
    for mode in ("deterministic", "sampled"):
        policy = rltrain.load(run, trust=True)
        by_mode[mode] = [policy.act(*pair, deterministic=mode == "deterministic") for pair in inputs]
    return plain(by_mode)


def weights(run):
    tensors = safetensors.numpy.load_file(max(Path(run, "checkpoints").glob("step_*")))
    names = [name for name in sorted(tensors) if name.startswith("weights/") and not name.endswith(".floor")]
    return np.concatenate([tensors[name].ravel() for name in names])


def record(name, line):
    inputs = plain(list(fixed_inputs(rltrain.load(name, trust=True))))
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(name, Path(folder, "run"))
        change = f"total_steps={STEPS + MORE_STEPS} log.every=16"
        command(f"resume {copy} {change} trust=true")
        rows = [json.loads(text) for text in (copy / "metrics.jsonl").read_text().splitlines()]
        rows = [{tag: row[tag] for tag in row if not tag.startswith("time/")} for row in rows if row["step"] > STEPS]
        distance = float(np.linalg.norm(weights(copy) - weights(name)))
        continued = {"change": change, "rows": rows, "distance": distance, "actions": actions(copy, inputs)}
    return {"command": line, "actions": actions(name, inputs), "continued": continued, "inputs": inputs}


def write_record(name, entries):
    lines = [f" {json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in entries.items()]
    Path(f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(names):
    folder = STORED / f"format_{FORMAT_VERSION}"
    folder.mkdir(exist_ok=True)
    os.chdir(folder)  # so that the logs hold no path of the machine
    sys.path.append(str(STORED))
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    os.environ["MINARI_DATASETS_PATH"] = str(folder / "datasets")
    for name in [name for name in RUNS if name in names]:
        line = f"{RUNS[name]} {TINY}"
        if "gail" in name and not Path("datasets").exists():
            with tempfile.TemporaryDirectory() as scratch:
                command(f"eval sac_dict record=sac_dict episodes=2 out={scratch}")
        if not Path(name).exists():
            command(f"{line} run_dir={name}")
        if not Path(f"{name}.json").exists():
            write_record(name, record(name, line))
    for name, sweep in SWEEPS.items():
        if name in names and not Path(name).exists():
            command(f"{sweep['command']} {sweep['first']} run_dir={name}", codes=(0, 75))
            write_record(name, sweep)


if __name__ == "__main__":
    main(sys.argv[1:] or [*RUNS, *SWEEPS])
