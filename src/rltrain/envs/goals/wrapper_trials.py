"""Finds out what a wrapper would have returned for another reward, by repeating its last step on a copy of it."""

import copy
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.envs.episode_info import SUCCESS_KEYS
from rltrain.envs.goals.methods import ACHIEVED_KEY, DESIRED_KEY, has_goals
from rltrain.envs.wrappers.layers import layers
from rltrain.errors import InputError

# A trial reward this many times the real one shows whether a wrapper clips.
LARGE_FACTOR = 1e3
CONTAINERS = (list, dict, set, deque, np.ndarray)


def cannot_relabel(wrapper: Any, cause: str) -> InputError:
    return InputError(
        f"algo.her cannot tell what {type(wrapper).__name__} would give for another goal, because {cause}. "
        "Give that wrapper a compute_reward(achieved, desired, info) that returns the wrapper's reward, with any "
        "other term passed through info. Or set algo.her=false."
    )


def reward_layers(env: Any) -> list[Any]:
    """Return the outermost layer that has `compute_reward`, and then the wrappers around it."""
    stack = list(layers(env))
    base = next((depth for depth, layer in enumerate(stack) if hasattr(type(layer), "compute_reward")), None)
    return [] if base is None else stack[base::-1]


@cache
def _without_finalizer(layer_class: type) -> type:
    """Return the class without its `__del__`, so that a discarded copy does not close the original's resources."""
    if not hasattr(layer_class, "__del__"):
        return layer_class
    return type(layer_class.__name__, (layer_class,), {"__del__": lambda _: None})


def copy_of(layer: Any, inner: Any = None) -> Any:
    """Copy a layer and the containers in its attributes. The copy wraps `inner`, or else copies of the inner layers."""
    layer_class: Any = type(layer)
    duplicate: Any = object.__new__(_without_finalizer(layer_class))
    attributes = vars(duplicate)
    for name, value in vars(layer).items():
        if name not in ("step", "reset"):
            attributes[name] = copy.copy(value) if isinstance(value, CONTAINERS) else value
    if isinstance(layer, gym.Wrapper | gym.vector.VectorWrapper):
        attributes["env"] = copy_of(layer.env) if inner is None else inner
    return duplicate


def slope_of(transform: Callable[[Any], Any], reward: Any) -> Any:
    """Return a if `transform` maps a reward r to a·r + b, or NaN if it is not linear. `reward` may be an array."""
    large = LARGE_FACTOR * (1 + abs(reward))
    trials = [reward, 0 * reward, 0 * reward + 1, large, -large]
    try:
        with np.errstate(all="ignore"):
            returned = np.array([transform(trial) for trial in trials], np.float64)
            slope = (returned[3] - returned[4]) / (2 * large)
            error = returned - returned[0] - slope * (np.array(trials) - reward)
            is_linear = (np.abs(error) <= 1e-5 * (np.abs(returned) + np.abs(returned[0]) + np.abs(slope))).all(0)
    except (ArithmeticError, ValueError):  # such as the logarithm of a negative reward
        return reward * np.nan
    return np.where(is_linear, slope, np.nan)


def checked_rewards(wrapper: Any, apply: Callable[[], np.ndarray], returned: np.ndarray) -> np.ndarray:
    """Return the first half of `apply()`, after checking that its second half equals what the wrapper `returned`."""
    try:
        for_new, for_old = np.split(apply(), 2)
        if np.allclose(for_old, returned, rtol=1e-3, atol=1e-5 * np.abs(returned).max()):
            return for_new
    except (AttributeError, TypeError, ValueError, RuntimeError):  # the wrapper only works during a step
        pass
    raise cannot_relabel(wrapper, "it does more than scale and add a term, and differently at each step")


class WrapperTrial:
    """Repeats a wrapper's last step without stepping the env. `results` are what the inner env returned in it."""

    def __init__(self, wrapper: Any, action: Any, results: list[Any]) -> None:
        self.wrapper = wrapper
        self.action = action
        self.earlier = results[:-1]
        self.last = results[-1]
        self.inner = copy_of(wrapper.env)
        self.generator = wrapper.np_random.bit_generator

    def _step(self, last: tuple[Any, ...]) -> tuple[Any, ...]:
        """Step a copy of the wrapper with `last` as the final inner result. The env's generator is not advanced."""
        results = iter([*self.earlier, last])
        extra_result: Any = last[0], 0.0, *last[2:]  # for a wrapper that steps again if `last` is not terminal

        def step(_: Any) -> tuple[Any, ...]:
            observation, *outcome, info = next(results, extra_result)
            return copy.copy(observation), *outcome, dict(info)

        self.inner.step = step
        state = self.generator.state
        try:
            return copy_of(self.wrapper, self.inner).step(self.action)
        finally:
            self.generator.state = state

    def _reward_for(self, reward: float) -> float:
        return float(self._step((self.last[0], reward, *self.last[2:]))[1])

    def slope(self) -> float:
        returned = self._reward_for(self.last[1])
        if returned != self._reward_for(self.last[1]):
            raise cannot_relabel(self.wrapper, "it pays another reward each time that it repeats a step")
        self._refuse_if_it_reads_the_goal(returned)
        slope = float(slope_of(self._reward_for, self.last[1]))
        if np.isnan(slope) and not isinstance(self.wrapper, gym.RewardWrapper):
            raise cannot_relabel(self.wrapper, "it is no gym.RewardWrapper, and does more than scale and add a term")
        return slope

    def _refuse_if_it_reads_the_goal(self, returned: float) -> None:
        observation = self.last[0]
        if not has_goals(observation):
            return
        achieved = np.asarray(observation[ACHIEVED_KEY])
        for goal, is_reached in ((achieved, True), (achieved + 1 + np.abs(achieved), False)):
            if float(self._step_with_goal(goal, is_reached)[1]) != returned:
                raise cannot_relabel(self.wrapper, "its own part of the reward depends on the goal")

    def check_goals_change_alike(self) -> None:
        """Check that the wrapper transforms both goals equally, so that an achieved goal can replace a desired one."""
        observation = self._step_with_goal(np.asarray(self.last[0][ACHIEVED_KEY]), True)[0]
        is_same_size = np.size(observation[ACHIEVED_KEY]) == np.size(self.last[0][ACHIEVED_KEY])
        if not (is_same_size and np.allclose(observation[ACHIEVED_KEY], observation[DESIRED_KEY], atol=0)):
            raise cannot_relabel(self.wrapper, "it resizes the goals, or changes the two of them differently")

    def _step_with_goal(self, goal: np.ndarray, is_reached: bool) -> tuple[Any, ...]:
        """Repeat the step with another goal in the observation, in the success flag and in the env's attributes."""
        observation, reward, terminated, truncated, info = self.last
        desired = observation[DESIRED_KEY]
        flags = [key for key in SUCCESS_KEYS if key in info]
        was_reached = any(np.all(info[key]) for key in flags) or np.array_equal(observation[ACHIEVED_KEY], desired)
        attributes = vars(self.inner.unwrapped)
        goal_attributes = {name: value for name, value in attributes.items() if _holds_goal(name, value, desired)}
        attributes.update({name: goal.reshape(np.shape(value)) for name, value in goal_attributes.items()})
        terminated = terminated and (is_reached or not was_reached)
        info = info | dict.fromkeys(flags, is_reached)
        try:
            return self._step(({**observation, DESIRED_KEY: goal.copy()}, reward, terminated, truncated, info))
        finally:
            attributes.update(goal_attributes)


def _holds_goal(name: str, value: Any, desired: Any) -> bool:
    if not ("goal" in name or "target" in name) or "achieved" in name:
        return False
    array = np.asarray(value if isinstance(value, np.ndarray | np.number | float | int | tuple) else None)
    return array.dtype.kind in "iuf" and array.size == np.size(desired) and np.allclose(array.flat, np.ravel(desired))
