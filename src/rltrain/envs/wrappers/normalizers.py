"""Finds Gymnasium's running normalisers in an env. Their statistics stay in the env, so a saved policy lacks them."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium.wrappers import vector

from rltrain.envs.adapters.returns import ReturnRecorder
from rltrain.envs.wrappers.layers import layers

OBSERVATION = (
    "Gymnasium's NormalizeObservation keeps its statistics in each copy of the env, so evaluation and a loaded or "
    "exported policy would go without them. Remove that wrapper, and use '+wrappers.normalize_observation={}', "
    "which is saved with the policy."
)
REWARD = (
    "Gymnasium's NormalizeReward hides the env's own rewards, so returns would be logged in units that drift. "
    "Remove that wrapper, and use '+wrappers.normalize_reward={}'."
)


def normalizer_faults(env: Any) -> str:
    """Return a message about the env's normalisers, or "" if it has none. A frozen normaliser is harmless."""
    return "\n".join(dict.fromkeys(_faults(env)))


def _faults(env: Any) -> Iterator[str]:
    stack = list(layers(env))
    # Returns are recorded inside the configured wrappers, so one of those may normalise a single env's rewards.
    recorded_at = next((depth for depth, layer in enumerate(stack) if isinstance(layer, ReturnRecorder)), 0)
    for depth, layer in enumerate(stack):
        if isinstance(layer, gym.wrappers.NormalizeObservation | vector.NormalizeObservation):
            if layer.update_running_mean:
                yield OBSERVATION
        elif isinstance(layer, gym.wrappers.NormalizeReward | vector.NormalizeReward):
            if layer.update_running_mean and depth >= recorded_at:
                yield REWARD
        elif isinstance(layer, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv):
            yield from _faults_of_copies(layer)


def _faults_of_copies(batch: gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv) -> Iterator[str]:
    """Check the copies in a Gymnasium vector env by their attributes, since they may be in other processes."""

    def all_have(name: str) -> bool:
        return all(batch.call("has_wrapper_attr", name))

    if all_have("update_running_mean") and any(batch.get_attr("update_running_mean")):
        yield from (fault for name, fault in (("obs_rms", OBSERVATION), ("return_rms", REWARD)) if all_have(name))
