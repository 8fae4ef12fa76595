"""Looks through an env's wrappers."""

from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym


def layers(env: Any) -> Iterator[Any]:
    """The wrappers from the outside in, then the env. One that holds another env as `env` counts as a wrapper."""
    seen = set()
    while hasattr(env, "step") and id(env) not in seen:
        seen.add(id(env))
        yield env
        attributes = getattr(env, "__dict__", {})
        env = next((attributes[name] for name in ("env", "aec_env", "_env", "gym_env") if name in attributes), None)


def attribute(env: Any, name: str) -> Any:
    """That of the outermost layer which has it, or None."""
    return next((value for layer in layers(env) if (value := getattr(layer, name, None)) is not None), None)


def methods(env: Any, name: str) -> list[Callable[..., Any]]:
    """Each layer's own. It is asked of the class, because some wrappers pass every other name on to what they wrap."""
    return [getattr(layer, name) for layer in layers(env) if callable(getattr(type(layer), name, None))]


def is_batched(env: Any) -> bool:
    if isinstance(env, gym.vector.VectorEnv):
        return True
    if hasattr(env, "possible_agents") or attribute(env, "num_envs") is None:
        return False
    if not isinstance(env, gym.Env):
        return True
    # Isaac Lab and ManiSkill are a gym.Env. Under a wrapper that takes the batch away, they are a single one.
    single = attribute(env, "single_observation_space")
    return single is not None and single != getattr(env, "observation_space", None)
