"""Shows that memory, open files and disk stay flat over a run with many evaluations, videos and checkpoints.

    python scripts/checks/long_run.py [key=value ...]

The replay buffer is full after the first tenth. Logs and videos are meant to grow, so they are not counted as disk.
"""

import sys
import tempfile
from pathlib import Path

import psutil

import rltrain

SETTINGS = (
    "algo=rainbow env=CartPole total_steps=60000 algo.buffer_size=5000 algo.updates_per_step=0.02 compile=false "
    "eval.every=2000 eval.episodes=2 eval.max_steps=50 eval.video=true checkpoint.every=200 log.every=2000"
)
ALLOWED_GROWTH = 1.1


def main(folder):
    process, samples = psutil.Process(), []

    def sample(_):
        disk = sum(path.stat().st_size for path in Path(folder, "checkpoints").rglob("*") if path.is_file())
        used = process.memory_info().rss / 1e6, process.num_fds(), len(process.children(True)), disk / 1e6
        samples.append(used)

    rltrain.train(*SETTINGS.split(), *sys.argv[1:], f"run_dir={folder}", callback=sample)
    third = len(samples) // 3
    thirds = [[max(each) for each in zip(*samples[i * third :][:third])] for i in range(3)]
    for name, peaks in zip(("memory, MB", "open files", "child processes", "checkpoints, MB"), zip(*thirds)):
        print(f"{name:16}", *(f"{peak:8.1f}" for peak in peaks), " (the most in each third of the run)")
    return any(last > ALLOWED_GROWTH * first for first, last in zip(thirds[0], thirds[2]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(temporary))
