"""Scores every algorithm's general defaults on tasks that have no preset, beside Stable-Baselines3's defaults.

    python scripts/benchmarks/untuned.py [--algos ppo sac] [--tuning] [--seeds 10 11 12]
        [--out runs/untuned] [KEY=VALUE ...]

By default it reports on the held-out tasks, and on one of them again in other units. Tune with --tuning, other seeds
and another --out: that trains rltrain alone, on the other tasks. Running it again continues where it was.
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
TUNING = {
    "box": ["Furnace", "Dial", "Beacon", "Pendulum-v1", "Crane"],
    "discrete": ["CartPole-v1", "Acrobot-v1", "Coins", "Warehouse", "Battery"],
    "team": ["Couriers", "Tugs"],
}
HELD_OUT = {"box": ["Glider", "Mixer"], "discrete": ["Shuttle", "Servers"], "team": ["Turbines", "Feeders"]}
# The kinds of task that each algorithm gets, and its budget. BC's and IQL's are gradient steps.
ALGORITHMS = {
    **dict.fromkeys(["ppo", "a2c", "sil", "gail"], (("box", "discrete"), 60_000)),
    **dict.fromkeys(["sac", "flashsac", "tqc", "crossq", "td3", "ddpg", "td7"], (("box",), 5000)),
    **dict.fromkeys(["dqn", "c51", "qrdqn", "rainbow"], (("discrete",), 30_000)),
    "pqn": (("discrete",), 60_000),
    **dict.fromkeys(["ippo", "mappo", "snac", "iac", "seac"], (("team",), 60_000)),
    **dict.fromkeys(["vdn", "qmix"], (("team",), 30_000)),
    **dict.fromkeys(["bc", "iql"], (("box", "discrete"), 3000)),
}
FROM_DATASETS = ("gail", "bc", "iql")
# By their names in stable_baselines3 or sb3_contrib.
PEERS = {name.lower(): name for name in ("PPO", "A2C", "SAC", "TD3", "DDPG", "DQN", "TQC", "CrossQ", "QRDQN")}
EPISODES = 50
FACTORS = [(1000, 0.001), (0.001, 1000)]  # of the observations and of the rewards


class Run(NamedTuple):
    library: str
    algo: str
    task: str
    seed: int
    observations: float = 1
    rewards: float = 1

    @property
    def name(self):
        return "_".join(map(str, self)).replace(".", "p")

    @property
    def teacher(self):
        """The run whose episodes it learns from, if it needs a dataset."""
        return self._replace(algo="ppo")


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


def train_rltrain(run, out, overrides):
    import rltrain

    scales = f"env.kwargs={{name:{run.task},observations:{run.observations},rewards:{run.rewards}}}"
    line = f"algo={run.algo} env=untuned_envs:make {scales} seed={run.seed} total_steps={ALGORITHMS[run.algo][1]}"
    data = [f"algo.demonstrations={run.teacher.name}"] if run.algo in FROM_DATASETS else []
    rltrain.train(*line.split(), *data, "threads=1", f"run_dir={out / run.name}", *overrides)
    policy = rltrain.load(out / run.name)
    return lambda _, seen: policy.act(seen if run.observations == 1 else np.float32(seen * run.observations))


def train_sb3(run):
    import sb3_contrib
    import stable_baselines3
    import torch

    torch.set_num_threads(1)
    algorithm = getattr(stable_baselines3, PEERS[run.algo], None) or getattr(sb3_contrib, PEERS[run.algo])
    model = algorithm("MlpPolicy", untuned_envs.make(run.task), seed=run.seed, device="cpu")
    model.learn(ALGORITHMS[run.algo][1])
    return lambda _, seen: model.predict(seen, deterministic=True)[0][()]


def execute(*command):
    done = subprocess.run([*map(str, command)], cwd=SCRIPTS, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return done.stdout


def record(teacher, out):
    """A dataset of 50 episodes of its sampled actions."""
    if not (out / "datasets" / f"{teacher.name}-v0").exists():
        options = f"record={teacher.name}", "episodes=50", "deterministic=false"
        execute(sys.executable, "-m", "rltrain", "eval", out / teacher.name, *options)


def score(run, options):
    """The final policy's mean return, in the task's own units. Both libraries meet the same episodes."""
    result = options.out / f"{run.name}.json"
    if not result.exists():
        python = options.sb3_python.absolute() if run.library == "sb3" else sys.executable
        order = json.dumps([run, str(options.out), options.overrides])
        result.write_text(execute(python, __file__, "--train", order).splitlines()[-1])
    return json.loads(result.read_text())


def planned(options):
    runs = []
    for algo in options.algos:
        tasks = [task for kind in ALGORITHMS[algo][0] for task in (TUNING if options.tuning else HELD_OUT)[kind]]
        runs += [Run("rltrain", algo, task, seed) for task in tasks for seed in options.seeds]
        if not options.tuning:
            runs += [Run("rltrain", algo, tasks[0], options.seeds[0], *factors) for factors in FACTORS]
        if algo in PEERS and options.sb3_seeds and not options.tuning:
            runs += [Run("sb3", algo, task, seed) for task in tasks for seed in options.seeds[: options.sb3_seeds]]
    return runs


def show(returns):
    """Each task is scaled from a random policy (0) to the best of these runs (1)."""
    from rltrain.analysis.statistics import interquartile_mean

    scaled = {}
    for task in {run.task for run in returns}:
        own = {run: value for run, value in returns.items() if run.task == task}
        random = mean_return(task, lambda env, _: env.action_space.sample())
        scaled |= {run: (value - random) / (max(own.values()) - random) for run, value in own.items()}
    for algo, library in dict.fromkeys((run.algo, run.library) for run in returns):
        own = {run: scaled[run] for run in returns if (run.algo, run.library) == (algo, library)}
        usual = {run: value for run, value in own.items() if (run.observations, run.rewards) == (1, 1)}
        by_task = {task: [usual[run] for run in usual if run.task == task] for task in (run.task for run in usual)}
        line = f"{algo:10}{library:8}IQM {interquartile_mean(np.array([*usual.values()])):.2f}"
        line += f", worst {min(usual.values()):.2f}; "
        line += ", ".join(f"{task} {np.mean(values):.2f}" for task, values in by_task.items())
        if costs := [usual[run._replace(observations=1, rewards=1)] - own[run] for run in own.keys() - usual.keys()]:
            line += f"; other units cost {max(costs):.2f}"
        print(line)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for rltrain")
    parser.add_argument("--algos", nargs="+", choices=ALGORITHMS, default=list(ALGORITHMS))
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--seeds", nargs="+", type=int, default=[10, 11, 12])
    parser.add_argument("--sb3-seeds", type=int, default=1, help="how many of the seeds Stable-Baselines3 gets")
    parser.add_argument("--out", type=lambda path: Path(path).resolve(), default="runs/untuned")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--sb3-python", type=Path, default=Path(".venv-peers/sb3/bin/python"), help="see benchmark.py")
    parser.add_argument("--train", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        run, out, overrides = Run(*options.train[0]), *options.train[1:]
        act = train_sb3(run) if run.library == "sb3" else train_rltrain(run, Path(out), overrides)
        print(float(mean_return(run.task, act)))
        return
    options.out.mkdir(parents=True, exist_ok=True)
    os.environ["MINARI_DATASETS_PATH"] = str(options.out / "datasets")
    runs = planned(options)
    teachers = list(dict.fromkeys(run.teacher for run in runs if run.algo in FROM_DATASETS))
    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(lambda teacher: (score(teacher, options), record(teacher, options.out)), teachers))
        show(dict(zip(runs, pool.map(lambda run: score(run, options), runs))))


if __name__ == "__main__":
    main()
