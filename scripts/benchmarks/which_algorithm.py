"""Compares the algorithms for continuous control, each with its general defaults, by env steps and by time.

    python scripts/benchmarks/which_algorithm.py [WORD ...] [--seeds 10 11 12] [--out runs/which]

Words choose the runs whose algorithm or task they name. Running it again continues where it stopped.
Each run has one thread, and its time is the processor's, so that other work on the machine changes it little.
"""

import argparse
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
from pathlib import Path

from rltrain.runs.folder import RunFolder
from rltrain.runs.metrics import rows_with

ALGORITHMS = ("flashsac", "sac", "td7", "crossq")
PUCK = "env=puck:Puck env.kwargs.curriculum=false env.num_envs=1024 eval.episodes=256"
TASKS = {
    **{name: f"env={name} total_steps=5e4" for name in ("HalfCheetah", "Hopper", "Walker2d")},
    "Puck": f"{PUCK} total_steps=6.6e5",
}
# PPO plays only the simulator, with the preset for that and three times the steps.
PPO = f"{PUCK} preset=batched total_steps=2e6"


def processor_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def train(algo, task, seed, out):
    """Return the run's evaluation returns by step, and the processor seconds of all its launches."""
    folder = RunFolder(out / task / f"{algo}_{seed}")
    timing = folder.path.with_suffix(".json")
    if folder.status() != "finished":
        keys = PPO if algo == "ppo" else f"{TASKS[task]} preset=none"
        arguments = f"algo={algo} {keys} seed={seed} threads=1 compile=true".split()
        start = processor_seconds() - (json.loads(timing.read_text()) if timing.exists() else 0)
        exit_code = subprocess.call([sys.executable, "-m", "rltrain", *arguments, f"run_dir={folder.path}"])
        timing.write_text(json.dumps(processor_seconds() - start))
        if exit_code:
            sys.exit(exit_code)
    returns = {row["step"]: row["eval/return"] for row in rows_with(folder.metrics_file, "eval/return")}
    return returns, json.loads(timing.read_text())


def return_after(run, seconds):
    """Return the latest evaluation that the run would have reached in this time."""
    returns, whole = run
    reached = [step for step in returns if step / max(returns) <= seconds / whole]
    return returns[max(reached, default=min(returns))]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--seeds", nargs="+", type=int, default=[10, 11, 12])
    parser.add_argument("--out", type=Path, default=Path("runs/which"))
    options = parser.parse_args()
    examples = Path(__file__).resolve().parents[2] / "examples"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(examples), os.environ.get("PYTHONPATH")]))
    algorithms = [name for name in (*ALGORITHMS, "ppo") if name in options.words] or [*ALGORITHMS, "ppo"]
    tasks = [name for name in TASKS if name in options.words] or TASKS
    results = {task: {} for task in tasks}
    for seed, task, algo in itertools.product(options.seeds, tasks, algorithms):
        if algo != "ppo" or task == "Puck":
            results[task].setdefault(algo, []).append(train(algo, task, seed, options.out))
    print(f"{'task':13}{'algorithm':10}{'seconds':>8}{'final':>10}{'in equal time':>15}  seeds")
    for task, by_algorithm in results.items():
        seconds = {algo: statistics.median(whole for _, whole in runs) for algo, runs in by_algorithm.items()}
        for algo, runs in by_algorithm.items():
            finals = [returns[max(returns)] for returns, _ in runs]
            early = statistics.median(return_after(run, min(seconds.values())) for run in runs)
            figures = f"{seconds[algo]:8.0f}{statistics.median(finals):10.4g}{early:15.4g}"
            print(f"{task:13}{algo:10}{figures}  {', '.join(f'{final:.4g}' for final in finals)}")


if __name__ == "__main__":
    main()
