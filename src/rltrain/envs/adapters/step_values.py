"""Converts the rewards and done flags that an env returns, and refuses values that are invalid."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rltrain.errors import InputError


def read_flag(value: Any, name: str) -> bool:
    """Read `terminated` or `truncated`, which may be a boolean or a whole number."""
    if value is True or value is False:
        return value
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf" or not float(array.item()).is_integer():
        raise InputError(f"`{name}` is {value!r:.60}. Return True or False.")
    return bool(array.item())


def read_flags(values: Any, name: str, is_absent: np.ndarray) -> np.ndarray:
    """Read one flag for each agent, or one for the team. An absent agent's flag is ignored, and becomes False."""
    flags = np.ravel(values)
    if flags.dtype == np.bool_:
        return flags & ~is_absent
    pairs = zip(np.broadcast_to(flags, is_absent.shape).tolist(), is_absent)
    return np.array([not absent and read_flag(flag, name) for flag, absent in pairs])


def read_reward(value: Any) -> float:
    """Convert a reward to a float. NaN and infinity are checked later, for the whole batch at once."""
    if isinstance(value, float):
        return value
    if value is not None and not isinstance(value, str | bytes):
        try:
            return float(np.asarray(value).item())
        except (TypeError, ValueError):
            pass
    raise InputError(f"the reward is {value!r:.60}. Return a number.")


def read_rewards(values: Any, is_absent: np.ndarray) -> np.ndarray:
    """Read one reward for each agent, or one for the team. An absent agent's reward is ignored, and becomes 0."""
    rewards = np.broadcast_to(np.ravel(values), is_absent.shape)
    if rewards.dtype.kind in "biuf":
        return np.where(is_absent, 0.0, rewards)
    return np.array([0.0 if absent else read_reward(reward) for reward, absent in zip(rewards.tolist(), is_absent)])


def check_observed(agents: Sequence[Any], observations: Sequence[Any], is_needed: Sequence[bool] | np.ndarray) -> None:
    """Refuse None as the observation of an agent that is present, because None marks an absent agent."""
    for agent, observation, needed in zip(agents, observations, is_needed):
        if observation is None and needed:
            raise InputError(f"the observation of {agent} is None or missing. Give one to each agent that takes part.")
