"""Recomputes the rewards of stored steps for other goals. `GoalRecorder` defines the columns that are read here."""

from typing import Protocol

import numpy as np

from rltrain.envs.episode_info import SUCCESS_KEYS
from rltrain.envs.goals.methods import parse_entry
from rltrain.errors import InputError
from rltrain.spaces.observations import Arrays

ACHIEVED = "observation.achieved_goal"
DESIRED = "observation.desired_goal"
# Two rewards whose relative difference is below this differ only by rounding.
ROUNDING = 1e-5


class GoalTask(Protocol):
    """What the env says about any goals. Goals are [batch, goal size], and the results [batch]."""

    def as_given(self, stored: np.ndarray) -> np.ndarray:
        """Turn goals from how observations are stored into the env's own values."""

    def reward(self, achieved: np.ndarray, desired: np.ndarray, info: Arrays) -> np.ndarray: ...

    def terminated(self, achieved: np.ndarray, desired: np.ndarray, info: Arrays, may_loop: bool) -> np.ndarray | None:
        """Return None if the env does not say, or if it would take a call for each step and `may_loop` is false."""

    def wrapper_rewards(self, number: int, new: np.ndarray, got: np.ndarray, paid: np.ndarray) -> np.ndarray:
        """Return what this wrapper, which `paid` for the rewards that it `got`, pays for `new` ones."""


def along_line(new: np.ndarray, got: np.ndarray, paid: np.ndarray, slope: np.ndarray | float) -> np.ndarray:
    """Return slope · new + b, with the offset b for which paid = slope · received + b."""
    term = paid - slope * got
    return slope * new + np.where(np.abs(term) > ROUNDING * np.abs(paid), term, 0)


class GoalSteps:
    """A batch of steps as `compute_reward` saw them, below all wrappers. Arrays are [steps, frames, ...].

    An action repeat gives a step several frames. The stored `goals` [steps, 3, goal size] and `reward` [steps] are used
    for steps that no wrapper changed.
    """

    def __init__(self, task: GoalTask, columns: Arrays, goals: np.ndarray, reward: np.ndarray) -> None:
        self.task = task
        self.columns = columns
        count = 1
        while f"{count}/reward" in columns:
            count += 1
        self.reward = self._by_frame("reward", count, reward).astype(np.float64)
        self.is_played = ~np.isnan(self.reward)
        self.last_frame = self.is_played.sum(1) - 1
        self.achieved, self.desired, self.desired_after = np.moveaxis(
            self._by_frame("goals", count, task.as_given(goals)), 2, 0
        )
        entries = sorted({name.partition("/info/")[2] for name in columns} - {""})
        self.info = {entry: self._by_frame(f"info/{entry}", count)[self.is_played] for entry in entries}

    def _by_frame(self, name: str, count: int, otherwise: np.ndarray | None = None) -> np.ndarray:
        found = {frame: self.columns[key] for frame in range(count) if (key := f"{frame}/{name}") in self.columns}
        if otherwise is not None:
            found[0] = np.where(np.isnan(found[0]), otherwise, found[0]) if 0 in found else otherwise
        if count == 1:
            return found[0][:, None]
        absent = np.full_like(next(iter(found.values())), np.nan)
        return np.stack([found.get(frame, absent) for frame in range(count)], axis=1)

    def at_last_frame(self, values: np.ndarray) -> np.ndarray:
        return values[np.arange(len(values)), self.last_frame]

    def _spread(self, values: np.ndarray) -> np.ndarray:
        spread = np.zeros(self.is_played.shape, values.dtype)
        spread[self.is_played] = values
        return spread

    def _rewards(self, *pairs: tuple[np.ndarray, np.ndarray]) -> list[np.ndarray]:
        """Return the rewards for each pair of achieved and desired goals, from one call of `compute_reward`."""
        achieved, desired = (np.concatenate([goals[self.is_played] for goals in side]) for side in zip(*pairs))
        info = {entry: np.concatenate([column] * len(pairs)) for entry, column in self.info.items()}
        return [self._spread(part) for part in self.task.reward(achieved, desired, info).reshape(len(pairs), -1)]

    def compute(self, goal: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the computed reward for the real goal, that for `goal`, and the gap to `goal`.

        The gap is how much less reward a frame earns than it would exactly at the goal.
        """
        real, new, best = self._rewards((self.achieved, self.desired), (self.achieved, goal), (goal, goal))
        if (self.desired != self.desired_after)[
            self.is_played
        ].any():  # the goal moved, so the env may have used either
            (after,) = self._rewards((self.achieved, self.desired_after))
            real = np.where(np.abs(after - self.reward) < np.abs(real - self.reward), after, real)
        return real, new, np.maximum(best - new, 0).astype(np.float32)

    def check_that_success_is_not_read(self) -> None:
        """Raise if the reward depends on the info's success flag, which holds only for the real goal."""
        flags = [entry for entry in self.info if parse_entry(entry).path[0] in SUCCESS_KEYS]
        if not flags:
            return
        goals = self.achieved[self.is_played], self.desired[self.is_played]
        flipped = self.info | {entry: 1 - self.info[entry] for entry in flags}
        if not np.allclose(self.task.reward(*goals, self.info), self.task.reward(*goals, flipped), atol=0):
            raise InputError(
                f"compute_reward reads info[{parse_entry(flags[0]).path[0]!r}], which holds only for the real goal, so "
                "algo.her cannot relabel its reward. Work out success from the goals that compute_reward is given."
            )

    def compute_terminated(self, goal: np.ndarray, may_loop: bool) -> np.ndarray:
        ends = self.task.terminated(self.achieved[self.is_played], goal[self.is_played], self.info, may_loop)
        return np.zeros_like(self.is_played) if ends is None else self._spread(ends)

    def through_wrappers(self, reward: np.ndarray, is_played: np.ndarray) -> np.ndarray:
        """Sum the frames' `reward` where `is_played`, apply the env's reward wrappers, and return [steps]."""
        reward = np.where(is_played, reward, 0)
        frames = np.arange(reward.shape[1])
        names = (name.partition("/wrapper/") for name in self.columns)
        for number, frame in sorted((int(number), int(frame)) for frame, found, number in names if found):
            record = self.columns[f"{frame}/wrapper/{number}"].astype(np.float64)
            rows = np.flatnonzero(~np.isnan(record[:, 0]))
            got, paid, slope, length = record[rows].T
            first = frame + 1 - length.astype(int)
            is_within = (first[:, None] <= frames) & (frames <= frame)
            new = (reward[rows] * is_within).sum(1)
            paid_now = along_line(new, got, paid, slope)
            if (is_curved := np.isnan(slope)).any():
                paid_now[is_curved] = self.task.wrapper_rewards(number, new[is_curved], got[is_curved], paid[is_curved])
            reward[rows] *= ~is_within
            reward[rows, frame] = paid_now * is_played[rows, first]
        return reward.sum(1)
