"""Finds out what a wrapper would have paid for another reward, by repeating its last step on a copy of it."""

import copy
import math
from collections import deque
from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.envs.episode_info import SUCCESS_KEYS
from rltrain.envs.goal_methods import ACHIEVED_KEY, DESIRED_KEY
from rltrain.errors import InputError

# Rewards this many times the real one show whether a wrapper clips.
FAR = 1e3
CONTAINERS = (list, dict, set, deque, np.ndarray)


def cannot_relabel(wrapper: Any, cause: str) -> InputError:
    return InputError(
        f"algo.her cannot tell what {type(wrapper).__name__} would give for another goal, because {cause}. "
        "Give that wrapper a compute_reward(achieved, desired, info) that returns the reward as it pays it, with any "
        "other term passed through info. Or set algo.her=false."
    )


@cache
def _without_finalizer(kind: type) -> type:
    """A copy that is thrown away must not close what it shares with the original."""
    return type(kind.__name__, (kind,), {"__del__": lambda _: None}) if hasattr(kind, "__del__") else kind


def _copy_of(layer: Any, inner: Any = None) -> Any:
    """Return a copy with its own attributes and containers, which wraps `inner`, or else copies of the layers below."""
    twin: Any = object.__new__(_without_finalizer(type(layer)))
    own = vars(twin)
    for name, value in vars(layer).items():
        if name not in ("step", "reset"):
            own[name] = copy.copy(value) if isinstance(value, CONTAINERS) else value
    if isinstance(layer, gym.Wrapper):
        own["env"] = _copy_of(layer.env) if inner is None else inner
    return twin


def rewards_from(wrapper: gym.RewardWrapper, rewards: np.ndarray) -> np.ndarray:
    """Apply the wrapper's `reward` method to each value."""
    twin = _copy_of(wrapper)
    distinct, places = np.unique(rewards, return_inverse=True)
    return np.array([float(twin.reward(value)) for value in distinct.tolist()])[places]


class Trial:
    """`results` are what the env below the wrapper returned during the step. The env itself takes no further step."""

    def __init__(self, wrapper: Any, action: Any, results: list[Any]) -> None:
        self.wrapper = wrapper
        self.action = action
        self.earlier = results[:-1]
        self.last = results[-1]
        self.inner = _copy_of(wrapper.env)
        self.generator = wrapper.np_random.bit_generator

    def _step(self, last: tuple[Any, ...]) -> tuple[Any, ...]:
        """Every trial draws the same random numbers, and leaves the env's generator as it was."""
        results = iter(self.earlier)

        def step(_: Any) -> tuple[Any, ...]:
            observation, *outcome, info = next(results, last)
            return copy.copy(observation), *outcome, dict(info)

        self.inner.step = step
        state = self.generator.state
        try:
            return _copy_of(self.wrapper, self.inner).step(self.action)
        finally:
            self.generator.state = state

    def _paid_for(self, reward: float) -> float:
        try:
            return float(self._step((self.last[0], reward, *self.last[2:]))[1])
        except (ArithmeticError, ValueError):  # such as the logarithm of a negative reward
            return math.nan

    def slope(self) -> float:
        """Return a, where the wrapper pays a·r + b for a reward r at this step. NaN means that it is no line."""
        reward = float(self.last[1])
        far = FAR * max(1.0, abs(reward))
        with np.errstate(all="ignore"):
            paid, *others = map(self._paid_for, (reward, 0.0, 1.0, far, -far))
        self._refuse_if_it_reads_the_goal(paid)
        slope = (others[2] - others[3]) / (2 * far)
        is_line = math.isfinite(slope) and all(
            abs(other - paid - slope * (trial - reward)) <= 1e-5 * (abs(other) + abs(paid))
            for trial, other in zip((0.0, 1.0, far), others)
        )
        if not is_line and not isinstance(self.wrapper, gym.RewardWrapper):
            raise cannot_relabel(self.wrapper, "it is no gym.RewardWrapper, and does more than scale and add a term")
        return slope if is_line else math.nan

    def _refuse_if_it_reads_the_goal(self, paid: float) -> None:
        observation = self.last[0]
        if not has_goals(observation):
            return
        achieved = np.asarray(observation[ACHIEVED_KEY])
        for goal, is_reached in ((achieved, True), (achieved + 1 + np.abs(achieved), False)):
            if not np.array_equal(float(self._step_toward(goal, is_reached)[1]), paid, equal_nan=True):
                raise cannot_relabel(self.wrapper, "its own part of the reward depends on the goal")

    def check_goals_change_alike(self) -> None:
        """An achieved goal can stand in for a desired one only if the wrapper shows both in the same way."""
        shown = self._step_toward(np.asarray(self.last[0][ACHIEVED_KEY]), True)[0]
        is_same_size = np.size(shown[ACHIEVED_KEY]) == np.size(self.last[0][ACHIEVED_KEY])
        if not (is_same_size and np.allclose(shown[ACHIEVED_KEY], shown[DESIRED_KEY], atol=0)):
            raise cannot_relabel(self.wrapper, "it resizes the goals, or changes the two of them differently")

    def _step_toward(self, goal: np.ndarray, is_reached: bool) -> tuple[Any, ...]:
        """Change the goal in the observation, in the info's success flag, and in the env's attributes that hold it."""
        observation, reward, terminated, truncated, info = self.last
        desired = observation[DESIRED_KEY]
        flags = [key for key in SUCCESS_KEYS if key in info]
        was_reached = any(np.all(info[key]) for key in flags) or np.array_equal(observation[ACHIEVED_KEY], desired)
        attributes = vars(self.inner.unwrapped)
        holders = {name: value for name, value in attributes.items() if _holds_goal(name, value, desired)}
        attributes.update({name: goal.reshape(np.shape(value)) for name, value in holders.items()})
        terminated = terminated and (is_reached or not was_reached)
        info = info | dict.fromkeys(flags, is_reached)
        try:
            return self._step(({**observation, DESIRED_KEY: goal.copy()}, reward, terminated, truncated, info))
        finally:
            attributes.update(holders)


def _holds_goal(name: str, value: Any, desired: Any) -> bool:
    if not ("goal" in name or "target" in name) or "achieved" in name:
        return False
    array = np.asarray(value if isinstance(value, np.ndarray | np.number | float | int | tuple) else None)
    return array.dtype.kind in "iuf" and array.size == np.size(desired) and np.allclose(array.flat, np.ravel(desired))


def has_goals(observation: Any) -> bool:
    return isinstance(observation, dict) and ACHIEVED_KEY in observation and DESIRED_KEY in observation
