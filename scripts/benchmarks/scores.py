"""Trains each row of the score table with rltrain's own sweep, holds it to its target, and writes a report.

    python scripts/benchmarks/scores.py [WORD ...] [--out runs/scores]

Words choose the rows whose algorithm or env they name. Running it again continues where it stopped.
"""

import argparse
import math
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.stats import bootstrap

from rltrain.checkpoint.store import Checkpoints
from rltrain.runs.folder import RunFolder
from rltrain.system.machine import allowed_cores
from rltrain.system.terminal import score


class Row(NamedTuple):
    algo: str
    env: str
    target: float | None  # with datasets, a share of their mean return. None is the score of the row before
    extra: str = ""
    seeds: str = "10,11,12"  # one where a run takes over 15 minutes on one core. Tuning takes seeds from 100 up
    is_ceiling: bool = False  # for a baseline that is to stay below its target
    datasets: tuple[str, ...] = ()
    worst: float = -math.inf  # the target of its worst seed, where it has one. `target` is that of the median

    def is_met(self, scores, target):
        median = statistics.median(scores)
        return median < target if self.is_ceiling else median >= target and min(scores) >= self.worst


MINIGRID = "env.ignore_keys=[mission] eval.episodes=50"
GOALS = "preset=goals eval.metric=success_rate"
SHORT = "total_steps=2e5 compile=true"
PARKING = "eval.episodes=100 compile=true"
FORAGING = "Foraging-5x5-2p-1f-coop-v3"
MEMORY = "preset=memory"
NO_MEMORY = "preset=memory network=mlp network.hidden=[64,64]"
# Each is played by PPO's seed 0 on this env, from its first checkpoint at or after the step `at`.
DATASETS = {
    "cheetah/expert": ("HalfCheetah", {"at": 1_000_000, "episodes": 10}),
    "hopper/expert": ("Hopper", {"at": 1_000_000, "episodes": 50}),
    "hopper/early": ("Hopper", {"at": 50_000, "episodes": 100, "deterministic": False}),
    "hopper/middle": ("Hopper", {"at": 150_000, "episodes": 50, "deterministic": False}),
    "hopper/late": ("Hopper", {"at": 1_000_000, "episodes": 20, "deterministic": False}),
}
MIXED = ("hopper/early", "hopper/middle", "hopper/late")
FIVE = "range(10,15)"
ROWS = [
    Row("ppo", "HalfCheetah", 7000, seeds="range(20,30)", worst=5000),
    Row("ppo", "Hopper", 3200, seeds=FIVE, worst=2500),
    Row("ppo", "Walker2d", 4200, seeds="range(15,20)", worst=3400),
    Row("a2c", "HalfCheetah", 3500, seeds=FIVE, worst=2500),
    Row("sac", "HalfCheetah", 5000, "total_steps=1e5", "10"),
    Row("td3", "HalfCheetah", 6000, "total_steps=1e5", "range(15,20)", worst=4500),
    Row("ddpg", "HalfCheetah", 3000, "total_steps=1e5"),
    *(Row(algo, "Pendulum", -200) for algo in ("sac", "td3", "ddpg")),
    *(Row(algo, "CartPole", 475) for algo in ("a2c", "ppo", "sil", "dqn", "c51")),
    Row("rainbow", "CartPole", 475, seeds="13,14,15"),
    Row("sac", "CartPole", 475, seeds="16,17,18"),
    Row("dqn", "MountainCar", -120),
    Row("dqn", "LunarLander", 150),
    Row("ppo", "LunarLander", 200),
    Row("ppo", "Breakout", 7, "total_steps=5e5 eval.every=250000 compile=true", "11"),  # random scores under 1.4
    Row("mappo", "simple_spread", -17.5),
    *(Row(algo, "simple_spread", -22) for algo in ("ippo", "snac", "iac")),
    Row("seac", "simple_spread", None),
    Row("seac", FORAGING, 0.45),  # 0.5 for each agent is the most there is
    Row("iac", FORAGING, None, is_ceiling=True),
    Row("ppo", "MiniGrid-Empty-Random-5x5", 0.93, f"{MINIGRID} total_steps=1e5"),
    Row("ppo", "MiniGrid-DoorKey-5x5", 0.9, MINIGRID),
    Row("dqn", "bits:Bits", 0.9, GOALS),
    Row("dqn", "bits:Bits", 0.2, f"{GOALS} algo.her=false", is_ceiling=True),
    Row("gail", "HalfCheetah", 0.7, datasets=("cheetah/expert",)),
    *(Row(algo, "HalfCheetah", 6000, "total_steps=5e4") for algo in ("crossq", "td7")),
    Row("tqc", "HalfCheetah", 4200, "total_steps=5e4"),
    *(Row(algo, "Pendulum", -200) for algo in ("tqc", "crossq", "td7")),
    *(Row(algo, "CartPole", 475) for algo in ("qrdqn", "pqn")),
    *(Row(algo, "Acrobot", -100) for algo in ("qrdqn", "pqn")),
    Row("pqn", "MinAtar/Asterix", 20),
    Row("sac", "partial:PendulumVelocity", -300, MEMORY),
    Row("td3", "partial:PendulumVelocity", -300, MEMORY, "13,14,15"),
    *(Row(algo, "partial:PendulumVelocity", -300, NO_MEMORY, is_ceiling=True) for algo in ("td3", "sac")),
    Row("dqn", "partial:CartPolePosition", 400, MEMORY),
    Row("dqn", "partial:CartPolePosition", 400, NO_MEMORY, is_ceiling=True),
    *(Row(algo, "simple_spread", -15) for algo in ("vdn", "qmix")),
    Row("bc", "Hopper", 0.8, datasets=("hopper/expert",)),
    Row("iql", "Hopper", 1.0, datasets=MIXED),
    Row("bc", "Hopper", None, is_ceiling=True, datasets=MIXED),
    Row("sac", "MountainCarContinuous", 85, "total_steps=3e4 algo.bonus=rnd", worst=85),
    Row("ppo", "maze:Maze", 0.6, f"{SHORT} algo.bonus=rnd"),
    Row("ppo", "maze:Maze", 0.6, SHORT, is_ceiling=True),
    Row("ppo", "mirror:Parking", -30, f"{PARKING} total_steps=6e4 algo.augment=mirror:left_right", FIVE),
    Row("ppo", "mirror:Parking", None, f"{PARKING} total_steps=9e4", FIVE, is_ceiling=True),
    Row("ppo", "rrd:DelayedParking", -80, f"{PARKING} total_steps=1e5 algo.kind=rrd:RRD"),
    Row("ppo", "rrd:DelayedParking", None, f"{PARKING} total_steps=1e5", is_ceiling=True),
]


def rltrain(*arguments):
    subprocess.run([sys.executable, "-m", "rltrain", *map(str, arguments)], check=True)


def folder_of(row, out):
    return out / f"{row.algo}_{re.split('[:/]', row.env)[-1]}{'_baseline' * row.is_ceiling}"


def train(row, out):
    """The row's final scores."""
    folder = folder_of(row, out)
    line = f"-m algo={row.algo} env={row.env} seed={row.seeds} threads=1 jobs={allowed_cores()} {row.extra}"
    data = [f"algo.demonstrations=[{','.join(row.datasets)}]"] if row.datasets else []
    rltrain(*line.split(), *data, f"run_dir={folder}")
    return [RunFolder(run).read_summary()["score"] for run in sorted(folder.iterdir())]


def record(name, out):
    """Returns the returns of the dataset's episodes."""
    import minari

    env, options = DATASETS[name]
    if f"{name}-v0" not in minari.list_local_datasets():
        teacher = out.with_name(f"{out.name}_teachers") / env
        rltrain(
            "algo=ppo", f"env={env}", "threads=1", "checkpoint.every=5e4", "checkpoint.keep=99", f"run_dir={teacher}"
        )
        steps = Checkpoints(RunFolder(teacher).checkpoints).steps()
        at = next(step for step in steps if step >= options["at"])
        rltrain("eval", teacher, f"record={name}", *(f"{key}={value}" for key, value in (options | {"at": at}).items()))
    return [episode.rewards.sum() for episode in minari.load_dataset(f"{name}-v0")]


def target_of(row, out):
    returns = [each for name in row.datasets for each in record(name, out)]
    if row.target is None:
        return statistics.median(train(ROWS[ROWS.index(row) - 1], out))
    return row.target * statistics.fmean(returns or [1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--out", type=Path, default=Path("runs/scores"))
    options, results = parser.parse_args(), []
    os.environ["MINARI_DATASETS_PATH"] = str(options.out.resolve() / "datasets")
    examples = Path(__file__).resolve().parents[2] / "examples"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(examples), os.environ.get("PYTHONPATH")]))
    rows = [row for row in ROWS if set(options.words) <= {row.algo, row.env}]
    if not rows:
        parser.error(f"no row is about {' and '.join(options.words)}")
    for row in rows:
        target = target_of(row, options.out)
        results.append((row, train(row, options.out), target))
    rltrain("report", options.out, f"out={options.out / 'report'}")
    for row, scores, target in results:
        figures = f"median {score(statistics.median(scores))}, worst {score(min(scores))}"
        if len(scores) > 1:
            np.random.seed(0)
            interval = bootstrap([scores], np.median, method="percentile").confidence_interval
            figures += f", 95% interval {' to '.join(map(score, interval))}"
        verdict = "met" if row.is_met(scores, target) else "MISSED"
        print(f"{verdict:7}{row.algo:8}{row.env:28}{figures}; target {target:g}; seeds {', '.join(map(score, scores))}")
    sys.exit(not all(row.is_met(scores, target) for row, scores, target in results))


if __name__ == "__main__":
    main()
