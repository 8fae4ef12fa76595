"""Converts the rewards and done flags that an env returns, and refuses values that are invalid."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rltrain.errors import InputError

_FLAGS = (bool, np.bool_)
_NUMBERS = (float, int, np.floating, np.integer, np.bool_)


def as_list(values: Any) -> list[Any]:
    """Return the entries of a scalar, a sequence or an array, flattened."""
    return [values] if isinstance(values, _NUMBERS) else np.asarray(values).ravel().tolist()


def has_cost(result: Sequence[Any]) -> bool:
    """Return whether a step gave Safety-Gymnasium's six values, of which the third is a cost."""
    return len(result) == 6 and isinstance(result[5], Mapping)


def with_cost_in_info(result: Sequence[Any]) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
    observation, reward, cost, terminated, truncated, info = result
    return observation, reward, terminated, truncated, {**info, "cost": cost}


def read_flag(value: Any, name: str) -> bool:
    """Read `terminated` or `truncated`, which may be a boolean or a whole number."""
    if isinstance(value, _FLAGS):
        return bool(value)
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf" or not float(array.item()).is_integer():
        raise InputError(f"`{name}` is {value!r:.60}. Return True or False.")
    return bool(array.item())


def read_flags(values: Any, name: str, is_absent: list[bool]) -> list[bool]:
    """Read one flag for each agent, or one for the team. An absent agent's flag is ignored, and becomes False."""
    if len(flags := as_list(values)) == 1:
        flags *= len(is_absent)
    if len(flags) != len(is_absent):
        raise InputError(f"`{name}` has {len(flags)} values for {len(is_absent)} agents. Give one, or one for each.")
    return [flag is not False and not absent and read_flag(flag, name) for flag, absent in zip(flags, is_absent)]


def read_reward(value: Any) -> float:
    """Convert a reward to a float. NaN and infinity are checked later, for the whole batch at once."""
    if isinstance(value, _NUMBERS):
        return float(value)
    if value is not None and not isinstance(value, str | bytes):
        try:
            return float(np.asarray(value).item())
        except (TypeError, ValueError):
            pass
    raise InputError(f"the reward is {value!r:.60}. Return a number.")


def check_observed(agents: Sequence[Any], observations: Sequence[Any], is_needed: Iterable[bool]) -> None:
    """Refuse None as the observation of an agent that is present, because None marks an absent agent."""
    for agent, observation, needed in zip(agents, observations, is_needed):
        if observation is None and needed:
            raise InputError(f"the observation of {agent} is None or missing. Give one to each agent that takes part.")
