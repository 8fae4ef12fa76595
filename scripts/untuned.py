"""Holds the defaults of PPO, SAC and DQN against Stable-Baselines3's, on tasks that have no preset.

    python scripts/untuned.py [--tuning] [--scales] [--seeds 10 11 12] [--out runs/untuned] [KEY=VALUE ...]

By default it reports on the held-out third. Tune with --tuning, other seeds and another --out: that trains rltrain
alone, on the rest. --scales multiplies one task's observations and rewards. Running it again continues where it was.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import untuned_envs

SCRIPTS = Path(__file__).resolve().parent
# By whether the actions are continuous.
TUNING = {
    True: ["Furnace", "Dial", "Beacon", "Pendulum-v1"],
    False: ["CartPole-v1", "Acrobot-v1", "Coins", "Warehouse"],
}
HELD_OUT = {True: ["Crane", "Reacher-v5"], False: ["Battery", "FrozenLake-v1"]}
STEPS = {"ppo": 60_000, "sac": 5000, "dqn": 30_000}
EPISODES = 50
SCALED = {"ppo": "Crane", "sac": "Crane", "dqn": "Battery"}
FACTORS = [(1000, 1), (0.001, 1), (1, 1000), (1, 0.001)]


class Run(NamedTuple):
    library: str
    algo: str
    task: str
    seed: int
    observations: float = 1
    rewards: float = 1


def mean_return(task, act):
    env, total = untuned_envs.make(task), 0.0
    env.action_space.seed(0)
    for episode in range(EPISODES):
        observation, is_over = env.reset(seed=10_000 + episode)[0], False
        while not is_over:
            observation, reward, *endings, _ = env.step(act(env, observation))
            total += reward
            is_over = any(endings)
    return total / EPISODES


def train_rltrain(run, folder, overrides):
    import rltrain

    scales = f"env.kwargs={{name:{run.task},observations:{run.observations},rewards:{run.rewards}}}"
    line = f"algo={run.algo} env=untuned_envs:make {scales} preset=none seed={run.seed} total_steps={STEPS[run.algo]}"
    rltrain.train(*line.split(), "threads=1", "eval.episodes=0", f"run_dir={folder}", *overrides)
    policy = rltrain.load(folder)
    return lambda _, seen: policy.act(seen if run.observations == 1 else np.float32(seen * run.observations))


def train_sb3(run):
    import stable_baselines3
    import torch

    torch.set_num_threads(1)
    algorithm = getattr(stable_baselines3, run.algo.upper())
    model = algorithm("MlpPolicy", untuned_envs.make(run.task), seed=run.seed, device="cpu").learn(STEPS[run.algo])
    return lambda _, seen: model.predict(seen, deterministic=True)[0][()]


def score(run, options):
    """The final policy's mean return, in the task's own units. Both libraries meet the same episodes."""
    folder = options.out.resolve() / "_".join(map(str, run))
    result = folder.with_name(f"{folder.name}.json")
    if not result.exists():
        python = options.sb3_python.absolute() if run.library == "sb3" else sys.executable
        order = json.dumps([run, str(folder), options.overrides])
        done = subprocess.run([python, __file__, "--train", order], cwd=SCRIPTS, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{run} failed:\n{done.stderr}")
        result.write_text(done.stdout.splitlines()[-1])
    return json.loads(result.read_text())


def planned(options):
    tasks = TUNING if options.tuning else HELD_OUT
    by_algo = {"ppo": tasks[True] + tasks[False], "sac": tasks[True], "dqn": tasks[False]}
    libraries = ["rltrain"] if options.tuning else ["rltrain", "sb3"]
    pairs = [(algo, task) for algo, own in by_algo.items() for task in own]
    runs = [Run(library, *pair, seed) for seed in options.seeds for pair in pairs for library in libraries]
    if options.scales:
        runs += [Run("rltrain", *pair, options.seeds[0], *factors) for pair in SCALED.items() for factors in FACTORS]
    return runs


def show(returns):
    """Each task is scaled from a random policy (0) to the best of these runs (1)."""
    from rltrain.analysis.statistics import interquartile_mean

    scaled = {}
    for task in {run.task for run in returns}:
        own = {run: value for run, value in returns.items() if run.task == task}
        random = mean_return(task, lambda env, _: env.action_space.sample())
        scaled |= {run: (value - random) / (max(own.values()) - random) for run, value in own.items()}
    groups = {}
    for run in returns:
        if (run.observations, run.rewards) == (1, 1):
            groups.setdefault((run.algo, run.library), {}).setdefault(run.task, []).append(scaled[run])
    for (algo, library), by_task in groups.items():
        means = ", ".join(f"{task} {np.mean(values):.2f}" for task, values in by_task.items())
        print(f"{algo:4}{library:8}IQM {interquartile_mean(np.concatenate([*by_task.values()])):.2f}; {means}")
    for run in returns:
        if (run.observations, run.rewards) != (1, 1):
            cost = scaled[run._replace(observations=1, rewards=1)] - scaled[run]
            print(
                f"{run.algo:4}{run.task}, observations × {run.observations}, rewards × {run.rewards}: costs {cost:.2f}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for rltrain")
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--scales", action="store_true")
    parser.add_argument("--seeds", nargs="+", type=int, default=[10, 11, 12])
    parser.add_argument("--out", type=Path, default=Path("runs/untuned"))
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--sb3-python", type=Path, default=Path(".venv-peers/sb3/bin/python"), help="see benchmark.py")
    parser.add_argument("--train", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        run, folder, overrides = Run(*options.train[0]), *options.train[1:]
        act = train_sb3(run) if run.library == "sb3" else train_rltrain(run, folder, overrides)
        print(float(mean_return(run.task, act)))
        return
    if options.tuning and options.scales:
        parser.error("--scales is on held-out tasks, so leave out --tuning")
    options.out.mkdir(parents=True, exist_ok=True)
    runs = planned(options)
    with ThreadPoolExecutor(options.jobs) as pool:
        show(dict(zip(runs, pool.map(lambda run: score(run, options), runs))))


if __name__ == "__main__":
    main()
