"""Trains within limits, with default settings, and scores each final policy on 50 episodes that it has not seen.

    python scripts/benchmarks/limits.py [TASK ...] [--seeds 0 1 2] [--folder runs/limits]

Running it again continues where it stopped. See docs/explanation/results.md.
"""

import argparse
import csv
import statistics
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np

SMALL = "network.hidden=[64,64]"
TASKS = {
    "cheetah": "algo=ppo env=HalfCheetah wrappers.speed._target_=limits:SpeedLimit constraints.cost=25 total_steps=3e6",
    "ppo": "algo=ppo env=limits:Market constraints.cost=4 total_steps=1e5",
    "a2c": "algo=a2c env=limits:Market constraints.cost=4 total_steps=1e5",
    "sac": f"algo=sac env=limits:Market constraints.cost=4 total_steps=1e4 {SMALL}",
    "td3": f"algo=td3 env=limits:Market constraints.cost=4 total_steps=1e4 {SMALL}",
    "dqn": f"algo=dqn env=limits:Market env.kwargs.choices=11 constraints.cost=4 total_steps=3e4 {SMALL}",
}


class SpeedLimit(gym.Wrapper):
    """The cost of Safety-Gymnasium's HalfCheetah velocity task: 1 for each step that is too fast."""

    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, info | {"cost": float(info["x_velocity"] > 3.2096)}


class Market(gym.Env):
    """For 20 steps, an effort a from 0 to 1 earns wa and costs a², at a wage w that is drawn from 0 to 2.

    The best effort is proportional to w, so the best return at a mean cost of 4 is √(4 · 20 · E[w²]) = 10.33.
    """

    observation_space = gym.spaces.Box(0, 2, (1,))

    def __init__(self, choices=None):
        self.choices = choices
        self.action_space = gym.spaces.Discrete(choices) if choices else gym.spaces.Box(0, 1, (1,))

    def draw_wage(self):
        self.wage = self.np_random.uniform(0, 2)
        return np.array([self.wage], np.float32)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.draw_wage(), {}

    def step(self, action):
        effort = action / (self.choices - 1) if self.choices else float(action[0])
        reward = self.wage * effort
        self.steps += 1
        return self.draw_wage(), reward, False, self.steps == 20, {"cost": effort**2}


def rltrain(line, *arguments):
    command = [sys.executable, "-m", "rltrain", *line.split(), *arguments]
    subprocess.run(command, cwd=Path(__file__).parent, check=True, stdout=subprocess.DEVNULL)


def held_out(task, seed, folder):
    run = folder / f"{task}_{seed}"
    rltrain(f"{TASKS[task]} seed={seed} threads=1", f"run_dir={run}")
    rltrain("eval at=latest episodes=50 threads=1", str(run), f"out={run / 'held_out.csv'}")
    with open(run / "held_out.csv") as file:
        episodes = list(csv.DictReader(file))
    return [statistics.fmean(float(episode[name]) for episode in episodes) for name in ("return", "info/cost")]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--folder", type=Path, default=Path("runs/limits"))
    options = parser.parse_args()
    for task in options.tasks:
        for seed in options.seeds:
            mean_return, cost = held_out(task, seed, options.folder.resolve())
            print(f"{task:8} seed {seed}: return {mean_return:,.2f}, cost {cost:.2f}", flush=True)
