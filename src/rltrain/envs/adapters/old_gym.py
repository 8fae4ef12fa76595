"""Runs envs that were written for OpenAI's Gym, through Shimmy. rltrain itself never imports Gym."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium

from rltrain.envs.building.constructors import parameters
from rltrain.errors import InputError


def is_gym_env(env: Any) -> bool:
    return not isinstance(env, gymnasium.Env) and isinstance(env, getattr(sys.modules.get("gym"), "Env", ()))


def registered_constructor(name: str) -> Callable[..., Any] | None:
    """Return a function that builds this id from Gym's registry, or None if Gym is not imported or lacks the id."""
    registry = getattr(sys.modules.get("gym.envs.registration"), "registry", None)
    if not isinstance(registry, dict) or name not in registry:
        return None
    return partial(sys.modules["gym"].make, name, disable_env_checker=True)  # its checker fails with NumPy 2


def _ignore_seed(seed: int | None) -> None:
    pass


def as_gymnasium(env: Any) -> gymnasium.Env:
    """Convert a Gym env. Before Gym 0.26, an env had a `seed` method, and `step` returned four values."""
    try:
        import shimmy
    except ModuleNotFoundError as error:
        raise InputError(
            f"{type(env.unwrapped).__name__} is an env of OpenAI's Gym, which runs through Shimmy. "
            "Install it with `pip install shimmy`."
        ) from error
    names, takes_kwargs = parameters(env.unwrapped.reset)
    is_before_0_26 = "return_info" in names or not ("seed" in names or takes_kwargs)
    if is_before_0_26:
        if not hasattr(env, "seed"):  # it relied on the method of Gym's base class, which did nothing and is now gone
            env.seed = _ignore_seed
        converted = shimmy.GymV21CompatibilityV0(env=env)
    else:
        converted = shimmy.GymV26CompatibilityV0(env=env)
    converted.spec = None  # Gymnasium's wrappers cannot read a Gym spec
    return converted
