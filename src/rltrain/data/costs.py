"""Sums the costs of training's episodes, which span rollouts."""

from typing import NamedTuple

import numpy as np


class CostSums(NamedTuple):
    """What has been measured of one cost. These add up over rollouts and over ranks."""

    episodes: np.ndarray  # for sampled and for greedy episodes: their number, Σ cost and Σ cost²
    steps: np.ndarray  # the number of steps, Σ cost² and Σ reward²


class CostTally:
    """Keeps the undiscounted sum of each cost in every running episode, and the `CostSums` of those that have ended."""

    def __init__(self, names: list[str], num_envs: int) -> None:
        self.names = names
        self.running = np.zeros((len(names), num_envs))
        self.totals = np.zeros((len(names), 3, 3))  # a cost's `episodes`, with its `steps` as a third row

    def add(self, costs: np.ndarray, reward: np.ndarray, ended: np.ndarray, is_greedy: np.ndarray) -> None:
        """Add a rollout. `costs` is [costs, steps, envs], and the others are [steps, envs]."""
        self.totals[:, 2, 0] += reward.size
        self.totals[:, 2, 1] += np.square(costs).sum((1, 2))
        self.totals[:, 2, 2] += np.square(reward).sum()
        start = 0
        for step in np.flatnonzero(ended.any(1)).tolist():
            self.running += costs[:, start : step + 1].sum(1)
            start = step + 1
            for kind, envs in enumerate([ended[step] & ~is_greedy[step], ended[step] & is_greedy[step]]):
                self.totals[:, kind] += (self.running[:, envs, None] ** np.arange(3)).sum(1)
            self.running[:, ended[step]] = 0
        self.running += costs[:, start:].sum(1)

    def by_name(self, totals: np.ndarray) -> dict[str, CostSums]:
        """Name the parts of `totals`, which are this tally's or the sum of all ranks'."""
        return {name: CostSums(rows[:2], rows[2]) for name, rows in zip(self.names, totals)}
