"""Stops runs of every algorithm family at random moments, and checks that nothing shows for it.

    python scripts/checks/kill_and_resume.py [--kills 300] [--seed 0] [--match REGEX]

A run is stopped and continued again and again. It must end with the weights and the best checkpoint of an
uninterrupted run, and with the same rows in its logs. Half of the signals are SIGKILL, of which every other waits for a
checkpoint file to be half written. The rest are SIGTERM and SIGHUP, which must lose no step.
"""

import argparse
import multiprocessing
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import rltrain
from rltrain.checkpoint.archive import read_plain_entry
from rltrain.runs.folder import RunFolder
from rltrain.runs.metrics import read_rows

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
COMMON = "threads=1 device=cpu compile=false network.hidden=[16] eval.episodes=1 eval.max_steps=50 log.every=64"
ON_POLICY = "env.num_envs=4 algo.horizon=16 total_steps=4096 checkpoint.every=128"
OFF_POLICY = "algo.warmup_steps=64 algo.batch_size=16 algo.buffer_size=300 algo.updates_per_step=0.25 total_steps=1024"
OFF_POLICY += " checkpoint.every=48"
MEMORY = "network=gru network.memory={size:8,sequence_length:4,burn_in:2}"
FAMILIES = {
    "ppo, native MuJoCo": f"algo=ppo env=Hopper algo.epochs=2 {ON_POLICY}",
    "a2c, LSTM": f"algo=a2c env=CartPole network=lstm network.memory.size=8 env.backend=sync {ON_POLICY}",
    "sil": f"algo=sil env=CartPole algo.imitation_batch_size=16 algo.buffer_size=500 {ON_POLICY}",
    "gail": f"algo=gail env=Pendulum algo.demonstrations=shown algo.epochs=1 algo.discriminator_updates=2 {ON_POLICY}",
    "seac": f"algo=seac env=simple_spread {ON_POLICY}",
    "mappo": f"algo=mappo env=simple_spread algo.epochs=1 {ON_POLICY}",
    "rainbow": f"algo=rainbow env=CartPole {OFF_POLICY}",
    "dqn, native Atari": f"algo=dqn env=Breakout wrappers.grey_resize.size=36 {OFF_POLICY}",
    "td3, OU noise": f"algo=td3 env=Pendulum algo.noise=ou {OFF_POLICY}",
    "sac, priorities": f"algo=sac env=HalfCheetah algo.prioritized=true {OFF_POLICY}",
    "tqc": f"algo=tqc env=Pendulum {OFF_POLICY}",
    "flashsac": f"algo=flashsac env=Pendulum {OFF_POLICY}",
    "crossq": f"algo=crossq env=Pendulum algo.batch_norm_warmup=100 algo.critic_hidden=[16] {OFF_POLICY}",
    "td7": f"algo=td7 env=Hopper algo.embedding_size=16 algo.assessment_after=500 {OFF_POLICY}",
    "qrdqn, GRU": f"algo=qrdqn env=CartPole {MEMORY} algo.prioritized=true {OFF_POLICY}",
    "qmix, GRU": f"algo=qmix env=simple_spread {MEMORY} env.num_envs=2 algo.horizon=4 {OFF_POLICY}",
    "pqn": f"algo=pqn env=CartPole {ON_POLICY}",
    "iql": "algo=iql env=Pendulum algo.demonstrations=shown algo.horizon=4 total_steps=256 checkpoint.every=12",
    "td3bc": "algo=td3bc env=Pendulum algo.demonstrations=shown algo.horizon=3 total_steps=256 checkpoint.every=12",
    "bc, GRU": f"algo=bc env=Pendulum algo.demonstrations=shown {MEMORY} algo.horizon=4 total_steps=256 "
    "checkpoint.every=12",
    "sac from ppo's actor": f"algo=sac env=Pendulum init_from=teacher {OFF_POLICY}",
    "ppo, compiled": f"algo=ppo env=Hopper algo.epochs=2 compile=true {ON_POLICY}",
    "sac, compiled": f"algo=sac env=Pendulum compile=true {OFF_POLICY}",
    "td3, compiled on two threads": f"algo=td3 env=Pendulum compile=true threads=2 {OFF_POLICY} "
    "network.hidden=[128,128] algo.batch_size=64",
    "tqc, compiled in bfloat16": f"algo=tqc env=Pendulum compile=true precision=bfloat16 {OFF_POLICY} "
    "network.hidden=[128,128] algo.batch_size=32",
    "sac with GAIL's reward": f"algo=sac env=Pendulum algo.gail=true algo.demonstrations=shown {OFF_POLICY}",
    "sac, a dataset": f"algo=sac env=Pendulum algo.demonstrations=shown algo.prioritized=true {OFF_POLICY}",
    "sac with a bonus": f"algo=sac env=Pendulum algo.bonus=rnd {OFF_POLICY}",
    "ppo with a bonus and a symmetry": "algo=ppo env=CartPole algo.bonus=rnd algo.augment=levels:mirror "
    f"algo.mirror_coef=1 algo.epochs=1 {ON_POLICY}",
    "dqn with shifted images": f"algo=dqn env=Breakout wrappers.grey_resize.size=36 algo.augment=shift {OFF_POLICY}",
    "ppo with a teacher": f"algo=ppo env=CartPole algo.teacher=levels:Coach algo.teacher_span=0.8 {ON_POLICY}",
    "dqn with a teacher": f"algo=dqn env=CartPole algo.teacher=levels:Coach algo.teacher_steps=300 {OFF_POLICY}",
    "distill, GRU": f"algo=distill env=CartPole algo.teacher=levels:Coach {MEMORY} {ON_POLICY}",
    "ppo with self-imitation": f"algo=ppo env=CartPole algo.sil=true algo.buffer_size=500 algo.epochs=1 {ON_POLICY}",
    "ppo, torch's optimiser, warming up": "algo=ppo env=Pendulum algo.epochs=1 algo.optimizer=torch.optim:NAdam "
    f"algo.weight_decay=0.1 algo.lr_warmup_steps=2048 {ON_POLICY}",
    "sac, partly frozen": f"algo=sac env=Pendulum network.freeze=[layers.0] network.actor_hidden=[8,8] {OFF_POLICY}",
    "rainbow, branches": f"algo=rainbow env=levels:Thrusters env.backend=sync {OFF_POLICY}",
    "ppo, picking a job": f"algo=ppo env=dispatch:Dispatch algo.epochs=1 network.entity_width=8 {ON_POLICY}",
    "dqn, a Sequence": f"algo=dqn env=dispatch:Dispatch env.kwargs.sequence=true network.entity_width=8 {OFF_POLICY}",
    "ppo within a limit": f"algo=ppo env=Hopper algo.epochs=1 constraints.x_velocity=-5 {ON_POLICY}",
    "sac within a limit": f"algo=sac env=Hopper constraints.x_velocity=-5 {OFF_POLICY}",
    "ppo in a game, with a pool": "algo=ppo env=pig:Pig env.opponents=[self,past,pig:hold_at_20] algo.epochs=1 "
    f"{MEMORY} {ON_POLICY}",
    "dqn in a game": f"algo=dqn env=classic/tictactoe env.opponents=[self,past] env.num_envs=2 {OFF_POLICY}",
    "mostly evaluating": f"algo=a2c env=Pendulum eval.episodes=8 eval.every=64 {ON_POLICY} total_steps=1024",
    "env with state": f"algo=ppo env=levels:Levels env.backend=sync algo.epochs=1 env.reseed_every=100 {ON_POLICY} "
    "wrappers.scale._target_=gymnasium.wrappers:NormalizeReward",
    "the same, in workers": f"algo=a2c env=levels:Levels env.backend=async env.reseed_every=100 {ON_POLICY}",
    "the same, in parallel": "algo=a2c env=levels:Levels env.backend=parallel threads=2 env.reseed_every=100 "
    f"{ON_POLICY}",
}
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGHUP)

LEVELS = '''
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.spaces import MultiBinary


class Coach:
    def reset(self):
        self.angle = 0.0

    def act(self, observation):
        self.angle = 0.5 * self.angle + observation[2]
        return int(self.angle + observation[3] > 0)


def mirror(observation, action):
    return -observation, 1 - action


class Levels(CartPoleEnv):
    """The pole grows with every episode, and the wind comes from NumPy's global generator."""

    episodes = 0

    def reset(self, **options):
        self.episodes += 1
        self.length = 0.5 + self.episodes / 100
        return super().reset(**options)

    def step(self, action):
        self.state[1] += np.random.normal(0, 0.01)
        return super().step(action)

    def state_dict(self):
        return {"episodes": self.episodes}

    def load_state_dict(self, state):
        self.episodes = state["episodes"]


class Thrusters(CartPoleEnv):
    """Three thrusters vote on the direction."""

    def __init__(self):
        super().__init__()
        self.one_push = self.action_space
        self.action_space = MultiBinary(3)

    def step(self, action):
        votes, self.action_space = self.action_space, self.one_push
        outcome = super().step(int(action.sum() > 1))
        self.action_space = votes
        return outcome
'''

# Forking from a process that has imported torch saves seconds for each kill.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["rltrain.training.launch", "tensorboard.plugins.hparams.summary_v2", "mujoco"])


def train(line):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the script itself may be under nohup
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    rltrain.train(*f"{COMMON} {line}".split())


def record_demonstrations():
    from rltrain.cli.main import dispatch

    train("algo=ppo env=Pendulum total_steps=1 run_dir=teacher")
    dispatch(["eval", "teacher", "record=shown"])


def run_to_end(function, *arguments):
    process = processes.Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(f"{function.__name__}{arguments} failed")


def run_and_stop(line, folder, seconds, number, in_a_save):
    """Send the signal this long after the run opens its folder. Returns where it struck, or nothing if too late."""

    def touched():
        return folder.log_file.stat().st_mtime_ns if folder.log_file.exists() else None

    def half_written():
        return {path: path.stat().st_mtime_ns for path in folder.checkpoints.rglob("*.partial")}

    before = touched()
    leftovers = half_written()
    process = processes.Process(target=train, args=(line,))
    process.start()
    while process.is_alive() and touched() == before:
        time.sleep(0.002)
    process.join(seconds)
    while in_a_save and process.is_alive() and not set(folder.checkpoints.rglob("*.partial")) - set(leftovers):
        pass
    if process.is_alive():
        os.kill(process.pid, number)
    process.join()
    if process.exitcode not in (0, -number):
        sys.exit(f"{line} failed")
    if folder.status() == "finished":
        return []
    if number == signal.SIGKILL:
        return [number.name] + ["in a save"] * bool(half_written().items() - leftovers.items())
    summary = folder.read_summary()
    saved = folder.checkpoints / f"step_{summary['steps']:010d}.safetensors"
    if summary["status"] != "stopped" or not saved.exists():
        sys.exit(f"{number.name} did not save {line}")
    return [number.name] + ["before the end of an evaluation"] * bool(read_plain_entry(saved, "unevaluated_row"))


def outcome(folder):
    """The weights, the best checkpoint's step, each row's step and returns, and the steps that TensorBoard shows."""
    rows = [(row["step"], row.get("episode/return"), row.get("eval/return")) for row in read_rows(folder.metrics_file)]
    files = sorted(folder.path.glob("events.out.tfevents.*"))
    shown = [event.step for file in files for event in LegacyEventFileLoader(str(file)).Load() if event.step]
    best = read_plain_entry(folder.checkpoints / "best.safetensors", "steps")
    summary = folder.read_summary()
    return summary["weights_sha256"], summary["inexact_resumes"], best, rows, shown


def try_family(line, kills, chance):
    """Returns whether every run was exact, and a count of where the signals struck."""
    if "compile=true" in line:  # so that the run that is timed finds the compiler's cache filled
        run_to_end(train, f"{line} stop_at_step=128")
    whole = RunFolder(tempfile.mkdtemp(dir="."))
    run_to_end(train, f"{line} run_dir={whole.path}")
    seconds = whole.read_summary()["seconds"]
    # Each launch of a compiled run spends most of its time before its first step.
    longest_wait = seconds * (1.0 if "compile=true" in line else 0.3) + 0.1
    struck = Counter()
    done = 0
    is_exact = True
    while done < kills:  # a run that finishes before it has had its share makes way for another
        folder = RunFolder(tempfile.mkdtemp(dir="."))
        own_line = f"{line} run_dir={folder.path}"
        while done < kills and folder.status() != "finished":
            turn = done % len(SIGNALS)
            where = run_and_stop(own_line, folder, chance.uniform(0, longest_wait), SIGNALS[turn], turn == 2)
            struck.update(where)
            done += bool(where)
        run_to_end(train, own_line)
        is_exact &= outcome(folder) == outcome(whole)
    return is_exact, struck


def in_words(struck):
    return ", ".join(f"{count} {where}" for where, count in sorted(struck.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--match", type=re.compile, default="", help="only the families whose name matches")
    options = parser.parse_args()
    chance = random.Random(options.seed)
    share = -(-options.kills // len(FAMILIES))
    total = Counter()
    all_exact = True
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["MINARI_DATASETS_PATH"] = str(Path("datasets").resolve())
        Path("levels.py").write_text(LEVELS)
        for example in ("dispatch.py", "pig.py"):
            shutil.copy(EXAMPLES / example, ".")
        run_to_end(record_demonstrations)
        for name in filter(options.match.search, FAMILIES):
            is_exact, struck = try_family(FAMILIES[name], share, chance)
            print(f"{'exact  ' if is_exact else 'DIFFERS'} {name:36}{in_words(struck)}", flush=True)
            total += struck
            all_exact &= is_exact
    print(f"{'in all':44}{in_words(total)}")
    sys.exit(not all_exact)


if __name__ == "__main__":
    main()
