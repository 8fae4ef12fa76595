"""Checks rltrain beside real simulators, on a CPU, each in a virtual environment of its own.

    python scripts/checks/real_simulators.py [pip] [mjlab] [maniskill] [--venvs FOLDER]

`pip` asks pip to resolve rltrain beside each simulator, and installs nothing. The other two check the env, train,
resume, evaluate and export, and must reach a score. mjlab is also filmed, which needs EGL or OSMesa.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from statistics import mean
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PAUSED = 75  # the exit code of a run that has stopped where it was asked to
TORCH = "torch==2.13.0"
# Isaac Lab itself needs Python 3.12, so its pins stand in for it.
NEIGHBOURS = {
    "mjlab": ["mjlab>=1.6", TORCH],
    "ManiSkill": ["mani-skill>=3.0.1", TORCH],
    "Gymnasium-Robotics": ["gymnasium-robotics>=1.4.2", "mujoco==3.3.7", TORCH],
    "dm_control": ["shimmy[dm-control]", "dm-control>=1.0.50", TORCH],
    "Isaac Lab's pins": ["mujoco~=3.12.0", "torch==2.11.0", "gymnasium>=1.2", "numpy>=2"],
}


class Task(NamedTuple):
    requirements: list[str]
    env: str
    training: str
    steps: int
    column: str  # of the evaluation's table
    least: float  # the mean that it must reach
    films: bool


TASKS = {
    "mjlab": Task(
        NEIGHBOURS["mjlab"],
        "env=mjlab_task:make env.num_envs=64",
        "algo=ppo preset=batched algo.batch_size=384",
        steps=92_160,
        column="return",
        least=4.5,
        films=True,
    ),
    "maniskill": Task(
        NEIGHBOURS["ManiSkill"],
        "env=maniskill_task:SteerBall-v1 env.num_envs=1",
        "algo=ppo algo.horizon=512 eval.metric=success_rate",
        steps=8192,
        column="success_rate",
        least=0.9,
        films=False,
    ),
}


def python_in(folder):
    if not (folder / "bin" / "python").exists():
        venv.create(folder, with_pip=True, upgrade_deps=True)
    return folder / "bin" / "python"


def succeeds(label, command, exit_code=0, **options):
    """Run a command, and show the end of its output only if it fails."""
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    is_good = result.returncode == exit_code
    print(f"ok     {label}" if is_good else f"FAILED {label}\n{result.stdout[-4000:]}", flush=True)
    return is_good


def resolves(venvs):
    dry_run = [python_in(venvs / "pip"), "-m", "pip", "install", "--dry-run", f"{ROOT}[all]"]
    results = [succeeds(f"pip resolves rltrain beside {name}", dry_run + pins) for name, pins in NEIGHBOURS.items()]
    return all(results)


def works(name, venvs):
    task = TASKS[name]
    python = python_in(venvs / name)
    install = [python, "-m", "pip", "install", "--no-compile", *task.requirements, "-e", f"{ROOT}[export]"]
    if not succeeds(f"{name}: install", install):
        return False
    budget = f"total_steps={task.steps} stop_at_step={task.steps // 2} eval.every={task.steps} eval.episodes=10"
    commands = [
        f"check {task.env}",
        f"{task.env} {task.training} {budget} eval.video={task.films} device=cpu compile=false run_dir=run",
        "resume run",
        f"eval run out=scores.csv video={task.films}",
        "export run",
    ]
    variables = os.environ | {"PYTHONPATH": str(HERE)}
    with tempfile.TemporaryDirectory() as folder:
        for line in commands:
            command = [python, "-m", "rltrain", *line.split()]
            if not succeeds(f"{name}: {line}", command, PAUSED if "stop_at" in line else 0, cwd=folder, env=variables):
                return False
        with Path(folder, "scores.csv").open() as table:
            score = mean(float(row[task.column]) for row in csv.DictReader(table))
        videos = len(list(Path(folder).rglob("*.mp4")))
    is_good = score >= task.least and videos == 2 * task.films
    verdict = "ok    " if is_good else "FAILED"
    print(f"{verdict} {name}: {task.column} {score:.2f} (at least {task.least} is needed), {videos} videos")
    return is_good


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["pip", *TASKS])
    parser.add_argument("--venvs", type=Path, default=ROOT / ".venv-simulators", help="they are kept, and used again")
    options = parser.parse_args()
    if unknown := set(options.names) - {"pip", *TASKS}:
        parser.error(f"there is no check named {min(unknown)}")
    venvs = options.venvs.resolve()
    results = [resolves(venvs) if name == "pip" else works(name, venvs) for name in options.names]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
