"""Recomputes the rewards of stored steps for other goals. `GoalRecorder` defines the columns that are read here."""

import numpy as np

from rltrain.envs.episode_info import SUCCESS_KEYS
from rltrain.envs.goals.methods import parse_entry
from rltrain.envs.vector import VectorEnv
from rltrain.errors import InputError
from rltrain.spaces.observations import Arrays

ACHIEVED = "observation.achieved_goal"
DESIRED = "observation.desired_goal"
# Two rewards whose relative difference is below this differ only by rounding.
ROUNDING = 1e-5

NO_COMPUTE_REWARD = (
    "algo.her needs the env's compute_reward(achieved, desired, info), which gives a step's reward for any goal. "
    "Add that method, or set algo.her=false."
)


class GoalTask:
    """Calls an env's goal methods, as Gymnasium-Robotics defines them. Goals are [batch, size], and results [batch]."""

    def __init__(self, envs: VectorEnv) -> None:
        self.envs = envs
        part = next(part for part in envs.spaces.observations[0] if part.field == DESIRED)
        self.first_category = np.ravel(part.space.start) if part.kind == "categorical" else 0
        if not envs.ask_about_goals("has_compute_reward"):
            raise InputError(NO_COMPUTE_REWARD)

    def to_env_values(self, stored: np.ndarray) -> np.ndarray:
        """Convert stored goals, whose categories count from 0, to the env's own values."""
        return stored + self.first_category

    def reward(self, achieved: np.ndarray, desired: np.ndarray, info: Arrays) -> np.ndarray:
        if (rewards := self.envs.ask_about_goals("compute", "compute_reward", achieved, desired, info)) is None:
            raise InputError(NO_COMPUTE_REWARD)
        return rewards

    def terminated(self, achieved: np.ndarray, desired: np.ndarray, info: Arrays, may_loop: bool) -> np.ndarray | None:
        """Call `compute_terminated`. Return None if the env has none, or if it is unbatched and `may_loop` is false."""
        ends = self.envs.ask_about_goals("compute", "compute_terminated", achieved, desired, info, may_loop)
        return None if ends is None else ends != 0

    def wrapper_rewards(self, number: int, new: np.ndarray, received: np.ndarray, paid: np.ndarray) -> np.ndarray:
        """Return what wrapper `number` makes of the rewards `new`, given that it turned `received` into `paid`."""
        return self.envs.ask_about_goals("wrapper_rewards", number, new, received, paid)


def apply_affine(new: np.ndarray, received: np.ndarray, paid: np.ndarray, slope: np.ndarray | float) -> np.ndarray:
    """Return slope · new + b, with the offset b for which paid = slope · received + b."""
    offset = paid - slope * received
    return slope * new + np.where(np.abs(offset) > ROUNDING * np.abs(paid), offset, 0)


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
        by_frame = self._by_frame("goals", count, task.to_env_values(goals))
        self.achieved, self.desired, self.desired_after = np.moveaxis(by_frame, 2, 0)
        entries = sorted({name.partition("/info/")[2] for name in columns} - {""})
        self.info = {entry: self._by_frame(f"info/{entry}", count)[self.is_played] for entry in entries}

    def _by_frame(self, name: str, count: int, default: np.ndarray | None = None) -> np.ndarray:
        recorded = {frame: self.columns[key] for frame in range(count) if (key := f"{frame}/{name}") in self.columns}
        if default is not None:
            recorded[0] = np.where(np.isnan(recorded[0]), default, recorded[0]) if 0 in recorded else default
        if count == 1:
            return recorded[0][:, None]
        absent = np.full_like(next(iter(recorded.values())), np.nan)
        return np.stack([recorded.get(frame, absent) for frame in range(count)], axis=1)

    def at_last_frame(self, values: np.ndarray) -> np.ndarray:
        return values[np.arange(len(values)), self.last_frame]

    def _pad_frames(self, values: np.ndarray) -> np.ndarray:
        padded = np.zeros(self.is_played.shape, values.dtype)
        padded[self.is_played] = values
        return padded

    def _rewards(self, *pairs: tuple[np.ndarray, np.ndarray]) -> list[np.ndarray]:
        """Return the rewards for each pair of achieved and desired goals, from one call of `compute_reward`."""
        achieved, desired = (np.concatenate([goals[self.is_played] for goals in side]) for side in zip(*pairs))
        info = {entry: np.concatenate([column] * len(pairs)) for entry, column in self.info.items()}
        return [self._pad_frames(part) for part in self.task.reward(achieved, desired, info).reshape(len(pairs), -1)]

    def compute(self, goal: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the computed reward for the real goal, that for `goal`, and the gap to `goal`.

        The gap is how much less reward a frame earns than it would exactly at the goal.
        """
        real, new, best = self._rewards((self.achieved, self.desired), (self.achieved, goal), (goal, goal))
        has_moved = self.desired != self.desired_after
        if has_moved[self.is_played].any():  # the env may then have used either goal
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
        return np.zeros_like(self.is_played) if ends is None else self._pad_frames(ends)

    def through_wrappers(self, reward: np.ndarray, is_played: np.ndarray) -> np.ndarray:
        """Sum the frames' `reward` where `is_played`, apply the env's reward wrappers, and return [steps]."""
        reward = np.where(is_played, reward, 0)
        frames = np.arange(reward.shape[1])
        names = (name.partition("/wrapper/") for name in self.columns)
        for number, frame in sorted((int(number), int(frame)) for frame, separator, number in names if separator):
            record = self.columns[f"{frame}/wrapper/{number}"].astype(np.float64)
            rows = np.flatnonzero(~np.isnan(record[:, 0]))
            received, paid, slope, length = record[rows].T
            first = frame + 1 - length.astype(int)
            is_within = (first[:, None] <= frames) & (frames <= frame)
            new = (reward[rows] * is_within).sum(1)
            new_paid = apply_affine(new, received, paid, slope)
            if (is_nonlinear := np.isnan(slope)).any():
                new_paid[is_nonlinear] = self.task.wrapper_rewards(
                    number, new[is_nonlinear], received[is_nonlinear], paid[is_nonlinear]
                )
            reward[rows] *= ~is_within
            reward[rows, frame] = new_paid * is_played[rows, first]
        return reward.sum(1)
