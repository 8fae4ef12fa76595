"""Finds out what a wrapper would have paid for another reward, by repeating its last step on a copy of it."""

import copy
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.envs.episode_info import SUCCESS_KEYS
from rltrain.envs.goals.methods import ACHIEVED_KEY, DESIRED_KEY
from rltrain.envs.wrappers.layers import layers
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


def from_reward_outward(env: Any) -> list[Any]:
    """Return the outermost layer that has `compute_reward`, and then the wrappers around it."""
    stack = list(layers(env))
    base = next((depth for depth, layer in enumerate(stack) if hasattr(type(layer), "compute_reward")), None)
    return [] if base is None else stack[base::-1]


@cache
def _without_finalizer(kind: type) -> type:
    """A copy that is thrown away must not close what it shares with the original."""
    return type(kind.__name__, (kind,), {"__del__": lambda _: None}) if hasattr(kind, "__del__") else kind


def copy_of(layer: Any, inner: Any = None) -> Any:
    """Return a copy with its own attributes and containers, which wraps `inner`, or else copies of the layers below."""
    kind: Any = type(layer)
    twin: Any = object.__new__(_without_finalizer(kind))
    own = vars(twin)
    for name, value in vars(layer).items():
        if name not in ("step", "reset"):
            own[name] = copy.copy(value) if isinstance(value, CONTAINERS) else value
    if isinstance(layer, gym.Wrapper | gym.vector.VectorWrapper):
        own["env"] = copy_of(layer.env) if inner is None else inner
    return twin


def slope_of(paid_for: Callable[[Any], Any], reward: Any) -> Any:
    """Return a, where a wrapper pays a·r + b for a reward r, or NaN if it does not. `reward` is one, or an array."""
    far = FAR * (1 + abs(reward))
    trials = [reward, 0 * reward, 0 * reward + 1, far, -far]
    try:
        with np.errstate(all="ignore"):
            paid = np.array([paid_for(trial) for trial in trials], np.float64)
            slope = (paid[3] - paid[4]) / (2 * far)
            error = paid - paid[0] - slope * (np.array(trials) - reward)
            is_line = (np.abs(error) <= 1e-5 * (np.abs(paid) + np.abs(paid[0]) + np.abs(slope))).all(0)
    except (ArithmeticError, ValueError):  # such as the logarithm of a negative reward
        return reward * np.nan
    return np.where(is_line, slope, np.nan)


def checked_rewards(wrapper: Any, apply: Callable[[], np.ndarray], paid: np.ndarray) -> np.ndarray:
    """Return the first half of what `apply` gives. The second half must be what the wrapper once `paid`."""
    try:
        for_new, for_old = np.split(apply(), 2)
        if np.allclose(for_old, paid, rtol=1e-3, atol=1e-5 * np.abs(paid).max()):
            return for_new
    except (AttributeError, TypeError, ValueError, RuntimeError):  # it needs the state of a step
        pass
    raise cannot_relabel(wrapper, "it does more than scale and add a term, and differently at each step")


class Trial:
    """`results` are what the env below the wrapper returned during the step. The env itself takes no further step."""

    def __init__(self, wrapper: Any, action: Any, results: list[Any]) -> None:
        self.wrapper = wrapper
        self.action = action
        self.earlier = results[:-1]
        self.last = results[-1]
        self.inner = copy_of(wrapper.env)
        self.generator = wrapper.np_random.bit_generator

    def _step(self, last: tuple[Any, ...]) -> tuple[Any, ...]:
        """Every trial draws the same random numbers, and leaves the env's generator as it was."""
        results = iter([*self.earlier, last])
        further: Any = last[0], 0.0, *last[2:]  # for a wrapper that goes on once the episode no longer ends

        def step(_: Any) -> tuple[Any, ...]:
            observation, *outcome, info = next(results, further)
            return copy.copy(observation), *outcome, dict(info)

        self.inner.step = step
        state = self.generator.state
        try:
            return copy_of(self.wrapper, self.inner).step(self.action)
        finally:
            self.generator.state = state

    def _paid_for(self, reward: float) -> float:
        return float(self._step((self.last[0], reward, *self.last[2:]))[1])

    def slope(self) -> float:
        paid = self._paid_for(self.last[1])
        if paid != self._paid_for(self.last[1]):
            raise cannot_relabel(self.wrapper, "it pays another reward each time that it repeats a step")
        self._refuse_if_it_reads_the_goal(paid)
        slope = float(slope_of(self._paid_for, self.last[1]))
        if np.isnan(slope) and not isinstance(self.wrapper, gym.RewardWrapper):
            raise cannot_relabel(self.wrapper, "it is no gym.RewardWrapper, and does more than scale and add a term")
        return slope

    def _refuse_if_it_reads_the_goal(self, paid: float) -> None:
        observation = self.last[0]
        if not has_goals(observation):
            return
        achieved = np.asarray(observation[ACHIEVED_KEY])
        for goal, is_reached in ((achieved, True), (achieved + 1 + np.abs(achieved), False)):
            if float(self._step_toward(goal, is_reached)[1]) != paid:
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
