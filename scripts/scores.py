"""Trains each row of the score table with rltrain's own sweep, holds it to its target, and writes a report.

    python scripts/scores.py [WORD ...] [--out runs/scores]

Words choose the rows whose algorithm or env they name. Running it again continues where it stopped.
"""

import argparse
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from rltrain.runs.folder import RunFolder
from rltrain.system.machine import allowed_cores


class Row(NamedTuple):
    algo: str
    env: str
    target: float  # for gail, a share of the demonstrator's return
    extra: str = ""
    seeds: str = "0,1,2"  # one seed where a run takes over 15 minutes on one core
    is_ceiling: bool = False  # for a baseline that is to stay below its target

    def is_met(self, score, target):
        return score < target if self.is_ceiling else score >= target


MINIGRID = "env.ignore_keys=[mission] eval.episodes=50"
GOALS = "preset=goals eval.metric=success_rate"
ROWS = [
    Row("ppo", "HalfCheetah", 5500),
    Row("ppo", "Hopper", 2400),
    Row("ppo", "Walker2d", 3400),
    Row("a2c", "HalfCheetah", 1800),
    Row("sac", "HalfCheetah", 5000, "total_steps=1e5", "0"),
    *(Row(algo, "HalfCheetah", 3000, "total_steps=1e5") for algo in ("td3", "ddpg")),
    *(Row(algo, "Pendulum", -200) for algo in ("sac", "td3", "ddpg")),
    *(Row(algo, "CartPole", 475) for algo in ("a2c", "ppo", "sil", "dqn", "c51", "rainbow", "sac")),
    Row("dqn", "MountainCar", -120),
    Row("dqn", "LunarLander", 150),
    Row("ppo", "LunarLander", 200),
    Row("ppo", "Breakout", 7, "total_steps=5e5 eval.every=250000 compile=true", "0"),  # random scores under 1.4
    Row("mappo", "simple_spread", -17.5),
    *(Row(algo, "simple_spread", -22) for algo in ("ippo", "iac", "snac", "seac")),
    Row("seac", "Foraging-5x5-2p-1f-coop-v3", 0.45, seeds="0"),  # 0.5 for each agent is the most there is
    Row("ppo", "MiniGrid-Empty-Random-5x5", 0.93, f"{MINIGRID} total_steps=1e5"),
    Row("ppo", "MiniGrid-DoorKey-5x5", 0.9, MINIGRID),
    Row("dqn", "bits:Bits", 0.9, GOALS),
    Row("dqn", "bits:Bits", 0.2, f"{GOALS} algo.her=false", is_ceiling=True),
    Row("gail", "HalfCheetah", 0.7, "algo.demonstrations=cheetah/expert"),
]


def rltrain(*arguments):
    subprocess.run([sys.executable, "-m", "rltrain", *map(str, arguments)], check=True)


def train(row, out):
    """The mean of the row's final scores."""
    folder = out / f"{row.algo}_{row.env.rpartition(':')[2]}{'_baseline' * row.is_ceiling}"
    line = f"-m algo={row.algo} env={row.env} seed={row.seeds} threads=1 jobs={allowed_cores()} {row.extra}"
    rltrain(*line.split(), f"run_dir={folder}")
    return statistics.fmean(RunFolder(run).read_summary()["score"] for run in folder.iterdir())


def record_demonstrations(out):
    """Ten episodes of PPO's seed 0. Returns their mean return."""
    import minari

    if "cheetah/expert-v0" not in minari.list_local_datasets():
        train(ROWS[0], out)
        rltrain("eval", out / "ppo_HalfCheetah" / "seed-0", "record=cheetah/expert", "episodes=10")
    return statistics.fmean(episode.rewards.sum() for episode in minari.load_dataset("cheetah/expert-v0"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--out", type=Path, default=Path("runs/scores"))
    options, results = parser.parse_args(), []
    os.environ["MINARI_DATASETS_PATH"] = str(options.out.resolve() / "datasets")
    examples = Path(__file__).resolve().parents[1] / "examples"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(examples), os.environ.get("PYTHONPATH")]))
    rows = [row for row in ROWS if set(options.words) <= {row.algo, row.env}]
    if not rows:
        parser.error(f"no row is about {' and '.join(options.words)}")
    for row in rows:
        target = row.target * (record_demonstrations(options.out) if row.algo == "gail" else 1)
        results.append((row, train(row, options.out), target))
    rltrain("report", options.out, f"out={options.out / 'report'}")
    for row, mean, target in results:
        verdict = "met" if row.is_met(mean, target) else "MISSED"
        print(f"{verdict:7}{row.algo:8}{row.env:28}{mean:10,.3f}  target {target:,g}")
    sys.exit(not all(row.is_met(mean, target) for row, mean, target in results))


if __name__ == "__main__":
    main()
