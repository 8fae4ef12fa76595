"""Kills runs of every algorithm family with SIGKILL at random moments, and checks that nothing shows for it.

    python scripts/kill_and_resume.py [--kills 100] [--seed 0]

A run is killed and continued again and again. It must end with the weights of an uninterrupted run, and with the same
rows in its logs. Every third kill waits for a checkpoint file to be half written.
"""

import argparse
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import rltrain
from rltrain.runs.folder import RunFolder
from rltrain.runs.metrics import read_rows

COMMON = "threads=1 device=cpu compile=false network.hidden=[16] eval.episodes=1 eval.max_steps=50 log.every=64"
ON_POLICY = "env.num_envs=4 algo.horizon=16 total_steps=4096 checkpoint.every=128"
OFF_POLICY = "algo.warmup_steps=64 algo.batch_size=16 algo.buffer_size=300 algo.updates_per_step=0.25 total_steps=1024"
OFF_POLICY += " checkpoint.every=48"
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
}

# Forking from a process that has imported torch saves seconds for each kill.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["rltrain.training.launch", "tensorboard.plugins.hparams.summary_v2", "mujoco"])


def train(line):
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


def run_and_kill(line, folder, seconds, in_a_save):
    """Kill it this long after it opens its folder. Returns whether it died, and whether a save was cut short."""

    def touched():
        return folder.log_file.stat().st_mtime_ns if folder.log_file.exists() else None

    def half_written():
        return {path: path.stat().st_mtime_ns for path in folder.checkpoints.rglob("*.partial")}

    before, leftovers = touched(), half_written()
    process = processes.Process(target=train, args=(line,))
    process.start()
    while process.is_alive() and touched() == before:
        time.sleep(0.002)
    process.join(seconds)
    while in_a_save and process.is_alive() and not set(folder.checkpoints.rglob("*.partial")) - set(leftovers):
        pass
    process.kill()
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        sys.exit(f"{line} failed")
    return process.exitcode != 0, bool(half_written().items() - leftovers.items())


def outcome(folder):
    """The weights, each row's step and returns, and the steps that TensorBoard shows."""
    rows = [(row["step"], row.get("episode/return"), row.get("eval/return")) for row in read_rows(folder.metrics_file)]
    files = sorted(folder.path.glob("events.out.tfevents.*"))
    shown = [event.step for file in files for event in LegacyEventFileLoader(str(file)).Load() if event.step]
    return folder.read_summary()["weights_sha256"], rows, shown


def try_family(number, line, kills, chance):
    whole = RunFolder(f"whole_{number}")
    run_to_end(train, f"{line} run_dir={whole.path}")
    seconds, done, cut_saves, is_exact = whole.read_summary()["seconds"], 0, 0, True
    while done < kills:  # a run that finishes before it has had its share makes way for another
        folder, died = RunFolder(tempfile.mkdtemp(dir=".")), True
        while died and done < kills:
            wait = chance.uniform(0, 0.3 * seconds + 0.1)
            died, cut_a_save = run_and_kill(f"{line} run_dir={folder.path}", folder, wait, done % 3 == 2)
            done, cut_saves = done + died, cut_saves + cut_a_save
        run_to_end(train, f"{line} run_dir={folder.path}")
        is_exact &= outcome(folder) == outcome(whole)
    return is_exact, cut_saves


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options, results = parser.parse_args(), []
    chance, share = random.Random(options.seed), -(-options.kills // len(FAMILIES))
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["MINARI_DATASETS_PATH"] = str(Path("datasets").resolve())
        run_to_end(record_demonstrations)
        for number, (name, line) in enumerate(FAMILIES.items()):
            is_exact, cut_saves = try_family(number, line, share, chance)
            print(f"{'exact  ' if is_exact else 'DIFFERS'} {name:20}{share} kills, {cut_saves} in a save", flush=True)
            results.append(is_exact)
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
