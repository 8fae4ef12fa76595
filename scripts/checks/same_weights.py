"""Trains every algorithm here and in another checkout of rltrain, and compares the weights and the logs bit for bit.

    python scripts/checks/same_weights.py CHECKOUT [--match REGEX] [--eager]

Run it after a change that should alter no arithmetic. Every case runs eagerly, and one of each family also runs
compiled, unless `--eager` is given. Weights are compared by value, so a parameter may change its name.
The other checkout's results are kept in its folder, as same_weights.json. Delete that file if the checkout changes.
"""

import argparse
import contextlib
import hashlib
import io
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import safetensors.numpy

ROOT = Path(__file__).resolve().parents[2]
STORED = ROOT / "tests" / "stored_runs"
DATASETS = STORED / "format_2" / "datasets"
COMMON = "device=cpu threads=1 eval.every=1e9 eval.episodes=1 eval.max_steps=20 log.every=64"

SMALL = "network.hidden=[8] total_steps=320"
ON_POLICY = f"{SMALL} algo.horizon=8 env.num_envs=2"
REPLAY = f"{SMALL} algo.warmup_steps=32 algo.batch_size=8 algo.buffer_size=128"
BODY = "env=stored_envs:Noise env.backend=sync env.kwargs.observation=body env.kwargs.action=box"
DEMONSTRATIONS = "algo.demonstrations=datasets/sac_dict-v0"
GAIL = f"algo=gail {BODY} {DEMONSTRATIONS} {ON_POLICY} algo.epochs=2 algo.discriminator_hidden=[4]"
MEMORY = "network.memory={size:4,action_embedding:2,sequence_length:2,burn_in:1}"
# These run both eagerly and compiled.
FAMILIES = [
    f"algo=ppo env=Pendulum {ON_POLICY}",
    f"algo=ppo algo.kind=stored_algorithms:Shrinking env=Pendulum {ON_POLICY}",
    f"algo=sil env=CartPole {ON_POLICY} algo.buffer_size=128 algo.imitation_batch_size=16",
    f"algo=seac env=toy_envs:Leavers env.backend=sync {ON_POLICY}",
    GAIL,
    f"algo=pqn env=CartPole {ON_POLICY} algo.batch_size=8",
    f"algo=rainbow env=CartPole {REPLAY} algo.atoms=5",
    f"algo=qmix env=toy_envs:Leavers env.backend=sync network=gru {MEMORY} {REPLAY} algo.updates_per_step=0.5",
    f"algo=sac env=Pendulum {REPLAY}",
    f"algo=td3 env=Pendulum {REPLAY}",
    f"algo=iql {BODY} {DEMONSTRATIONS} {SMALL} algo.horizon=8",
]
# These reach the presets, and the options that the stored runs leave out.
FURTHER_CASES = [
    "algo=ppo env=HalfCheetah total_steps=5000",
    "algo=ppo env=Pong total_steps=1 algo.horizon=16",
    "algo=ppo env=Taxi total_steps=2000",
    "algo=a2c env=Breakout network=impala_cnn env.backend=sync env.num_envs=2 total_steps=40",
    "algo=dqn env=CartPole total_steps=1500",
    "algo=c51 env=Blackjack total_steps=1200",
    "algo=sac env=Hopper total_steps=250 algo.warmup_steps=200",
    "algo=snac env=simple_speaker_listener network=gru total_steps=400",
    "algo=ippo env=Foraging-5x5-2p-1f-v3 total_steps=1",
    f"algo=ppo env=Pendulum {ON_POLICY} algo.optimizer=radam algo.critic_lr=0.01 algo.critic_max_grad_norm=0.1",
    f"algo=mappo env=toy_envs:Leavers env.backend=sync network=gru network.memory.size=4 {ON_POLICY}",
    f"algo=vdn env=toy_envs:Leavers env.backend=sync {REPLAY} algo.updates_per_step=0.5 algo.n_step=2",
    f"algo=sac env=Pendulum network=gru {MEMORY} {REPLAY} algo.prioritized=true",
    f"algo=td3 env=Pendulum network=lstm {MEMORY} {REPLAY}",
    f"algo=dqn env=toy_envs:Masked env.backend=sync {REPLAY} algo.noisy=true",
    f"{GAIL} algo.lr_schedule=adaptive algo.task_reward_share=0.5 algo.gradient_penalty_coef=1",
    # Gymnasium's vector envs spend a step on each reset, which must not be learned from.
    f"algo=ppo env=gymnasium:make_vec env.kwargs.id=CartPole-v1 network=gru network.memory.size=4 {ON_POLICY}",
    f"algo=sil env=gymnasium:make_vec env.kwargs.id=CartPole-v1 {ON_POLICY} algo.buffer_size=128",
    f"algo=pqn env=gymnasium:make_vec env.kwargs.id=CartPole-v1 {ON_POLICY} algo.batch_size=8",
    f"algo=dqn env=gymnasium:make_vec env.kwargs.id=CartPole-v1 network=gru {MEMORY} {REPLAY} env.num_envs=2",
    f"algo=sac env=gymnasium:make_vec env.kwargs.id=CartPole-v1 {REPLAY} env.num_envs=2 algo.n_step=3",
]


def all_commands():
    records = [json.loads(path.read_text()) for path in sorted(STORED.glob("format_2/*.json"))]
    stored = [f"{record['command']} total_steps=320" for record in records if "actions" in record]
    eager = [f"{command} compile=false" for command in FAMILIES + FURTHER_CASES + stored]
    return eager + [f"{command} compile=true" for command in FAMILIES]


def checksum(parts):
    return hashlib.sha256(b"".join(parts)).hexdigest()


def train_and_measure(command):
    """Return checksums of the weights that the command ends with, and of its logs without the timings."""
    import rltrain

    with contextlib.redirect_stdout(io.StringIO()):
        folder = Path(rltrain.train(*f"{command} {COMMON}".split())["run_dir"])
    latest = max((folder / "checkpoints").glob("*[0-9].safetensors"))
    weights = [array for name, array in safetensors.numpy.load_file(latest).items() if name.startswith("weights/")]
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    logged = [sorted(item for item in row.items() if not item[0].startswith("time/")) for row in rows]
    return {
        "weights": checksum(sorted(array.tobytes() for array in weights)),
        "logs": checksum([repr(logged).encode()]),
    }


def serve(commands_file):
    """The main function of the process that trains one checkout. It prints a line of JSON for each command."""
    for command in json.loads(Path(commands_file).read_text()):
        try:
            result = train_and_measure(command)
        except (ValueError, RuntimeError) as error:
            result = {"error": str(error)}
        print(json.dumps(result), flush=True)


def results_of(checkout, commands):
    """Yield each command with its result, from a process that imports the checkout's rltrain."""
    path = os.pathsep.join(map(str, [checkout.resolve() / "src", STORED, ROOT / "tests"]))
    with tempfile.TemporaryDirectory() as folder:
        variables = {"PYTHONPATH": path, "MINARI_DATASETS_PATH": str(DATASETS), "XDG_STATE_HOME": folder}
        Path(folder, "datasets").symlink_to(DATASETS)
        Path(folder, "commands.json").write_text(json.dumps(commands))
        server = [sys.executable, Path(__file__).resolve(), "--serve", "commands.json"]
        with subprocess.Popen(server, cwd=folder, env=os.environ | variables, stdout=subprocess.PIPE) as process:
            yield from zip(commands, map(json.loads, process.stdout), strict=True)


def reference_results(checkout, commands):
    file = checkout / "same_weights.json"
    known = json.loads(file.read_text()) if file.exists() else {}
    if missing := [command for command in commands if command not in known]:
        known |= results_of(checkout, missing)
        file.write_text(json.dumps(known, indent=1))
    return known


def verdict(ours, theirs):
    if error := ours.get("error") or theirs.get("error"):
        return f"FAILED {'here' if 'error' in ours else 'there'} ({error})"
    differing = [part for part in ours if ours[part] != theirs[part]]
    return f"DIFFERENT {' and '.join(differing)}" if differing else "same"


def main():
    if sys.argv[1:2] == ["--serve"]:
        return serve(sys.argv[2])
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--match", default="", help="run only the commands that match this")
    parser.add_argument("--eager", action="store_true", help="leave out the compiled runs")
    options = parser.parse_args()
    if not (options.checkout / "src" / "rltrain").is_dir():
        parser.error(f"{options.checkout} is not a checkout of rltrain.")
    commands = [command for command in all_commands() if re.search(options.match, command)]
    commands = [command for command in commands if not (options.eager and command.endswith("compile=true"))]
    theirs = reference_results(options.checkout, commands)
    same = 0
    for command, ours in results_of(ROOT, commands):
        outcome = verdict(ours, theirs[command])
        same += outcome == "same"
        print(f"{outcome}: {command}", flush=True)
    print(f"{same} of {len(commands)} are the same.")
    sys.exit(same < len(commands))


if __name__ == "__main__":
    main()
