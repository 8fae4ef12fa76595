"""Looks through an env's layers, which are its wrappers and the env itself."""

from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym


def layers(env: Any) -> Iterator[Any]:
    """Yield the wrappers from the outside in, and then the env. Any object that holds an env counts as a wrapper."""
    seen = set()
    while hasattr(env, "step") and id(env) not in seen:
        seen.add(id(env))
        yield env
        attributes = getattr(env, "__dict__", {})
        env = next((attributes[name] for name in ("env", "aec_env", "_env", "gym_env") if name in attributes), None)


def attribute(env: Any, name: str) -> Any:
    """Return the attribute of the outermost layer that has it, or None."""
    return next((value for layer in layers(env) if (value := getattr(layer, name, None)) is not None), None)


def methods(env: Any, name: str) -> list[Callable[..., Any]]:
    """Return each layer's method of this name. It looks at the class, since some wrappers forward unknown names."""
    return [getattr(layer, name) for layer in layers(env) if callable(getattr(type(layer), name, None))]


def is_batched(env: Any) -> bool:
    if isinstance(env, gym.vector.VectorEnv):
        return True
    if hasattr(env, "possible_agents") or attribute(env, "num_envs") is None:
        return False
    if not isinstance(env, gym.Env):
        return True
    # The batched envs of Isaac Lab and ManiSkill subclass gym.Env. A wrapper may turn one into a single env.
    single = attribute(env, "single_observation_space")
    return single is not None and single != getattr(env, "observation_space", None)
