"""Kills runs at random moments of a compile with an empty cache, and checks that nothing shows for it.

    python scripts/checks/kill_while_compiling.py [--kills 50] [--seed 0]

The same command is then run again with whatever the cache holds. It must compile, and end with the weights of an
unbroken run. Every other kill takes the C++ compiler with it. The rest leave that running beside the next start.
"""

import argparse
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import rltrain
from rltrain.runs.folder import RunFolder

COMMON = "threads=1 device=cpu compile=true network.hidden=[16] eval.episodes=0 total_steps=64 checkpoint.every=16"
LINKED = "algo=ppo env=CartPole env.num_envs=2 algo.horizon=8 algo.batch_size=8"
# Its critics' loss sorts, so that graph is not linked, and Inductor's own cache takes part.
NOT_LINKED = "algo=tqc env=Pendulum algo.critic_hidden=[16] algo.warmup_steps=32 algo.batch_size=8"

# Forking from a process that has imported Inductor makes the kills fall in the compile itself.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["rltrain.training.launch", "rltrain.compile.inductor"])


def train(line, folder):
    os.setsid()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/cache"
    tempfile.tempdir = folder
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    rltrain.train(*f"{COMMON} {line} run_dir={folder}/run".split())


def start(line, folder):
    process = processes.Process(target=train, args=(line, folder))
    process.start()
    return process


def finish(line, folder):
    """Return the weights' checksum, or None if the run failed or any of it was eager."""
    process = start(line, folder)
    process.join()
    run = RunFolder(Path(folder, "run"))
    if process.exitcode or "eagerly" in run.log_file.read_text() or run.read_summary()["inexact_resumes"]:
        return None
    return run.read_summary()["weights_sha256"]


def count_exact(line, kills, chance):
    with tempfile.TemporaryDirectory() as folder:
        expected = finish(line, folder) or sys.exit(f"{line} does not compile")
        longest = RunFolder(Path(folder, "run")).read_summary()["seconds"]
    done = exact = 0
    while done < kills:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            process, moment = start(line, folder), chance.uniform(0, longest)
            while process.is_alive() and not Path(folder, "run", "config.yaml").exists():
                time.sleep(0.01)
            process.join(moment)
            with suppress(ProcessLookupError):
                (os.killpg if done % 2 else os.kill)(process.pid, signal.SIGKILL)
            process.join()
            if process.exitcode != -signal.SIGKILL:  # it was over already
                longest = min(longest, moment)
                continue
            is_exact = finish(line, folder) == expected
        print(f"{'exact  ' if is_exact else 'DIFFERS'} {line.split()[0]}, killed after {moment:.1f} s", flush=True)
        done += 1
        exact += is_exact
    return exact


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance, fifth = random.Random(options.seed), options.kills // 5
    exact = count_exact(LINKED, options.kills - fifth, chance) + count_exact(NOT_LINKED, fifth, chance)
    print(f"{exact} of {options.kills} ended with the unbroken run's weights")
    sys.exit(exact != options.kills)


if __name__ == "__main__":
    main()
