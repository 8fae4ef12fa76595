"""Asks an env about goals that it never had, for hindsight."""

import numpy as np

from rltrain.data.hindsight.goal_steps import DESIRED
from rltrain.envs.vector import VectorEnv
from rltrain.errors import InputError
from rltrain.spaces.observations import Arrays


class EnvGoals:
    """Its `compute_reward` and `compute_terminated`, as Gymnasium-Robotics defines them, and its reward wrappers."""

    def __init__(self, envs: VectorEnv) -> None:
        self.envs = envs
        part = next(part for part in envs.spaces.observations[0] if part.field == DESIRED)
        self.first_category = np.ravel(part.space.start) if part.kind == "categorical" else 0
        if not envs.ask_about_goals("has_compute_reward"):
            raise _no_compute_reward()

    def as_given(self, stored: np.ndarray) -> np.ndarray:
        return stored + self.first_category

    def reward(self, achieved: np.ndarray, desired: np.ndarray, info: Arrays) -> np.ndarray:
        if (rewards := self.envs.ask_about_goals("compute", "compute_reward", achieved, desired, info)) is None:
            raise _no_compute_reward()
        return rewards

    def terminated(self, achieved: np.ndarray, desired: np.ndarray, info: Arrays, may_loop: bool) -> np.ndarray | None:
        ends = self.envs.ask_about_goals("compute", "compute_terminated", achieved, desired, info, may_loop)
        return None if ends is None else ends != 0

    def wrapper_rewards(self, number: int, new: np.ndarray, got: np.ndarray, paid: np.ndarray) -> np.ndarray:
        return self.envs.ask_about_goals("wrapper_rewards", number, new, got, paid)


def _no_compute_reward() -> InputError:
    return InputError(
        "algo.her needs the env's compute_reward(achieved, desired, info), which gives a step's reward for any goal. "
        "Add that method, or set algo.her=false."
    )
