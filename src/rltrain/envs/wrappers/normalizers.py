"""Finds Gymnasium's running normalisers in an env. Their statistics stay in each copy, out of a policy's reach."""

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
    """Say what goes wrong with this env's normalisers, or return no text. One that is frozen does no harm."""
    return "\n".join(dict.fromkeys(_faults(env)))


def _faults(env: Any) -> Iterator[str]:
    stack = list(layers(env))
    # Returns are recorded below the config's wrappers, so those may change a single env's rewards.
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
    """The copies may be in other processes, so they are asked by name."""

    def have(name: str) -> bool:
        return all(batch.call("has_wrapper_attr", name))

    if have("update_running_mean") and any(batch.get_attr("update_running_mean")):
        yield from (fault for name, fault in (("obs_rms", OBSERVATION), ("return_rms", REWARD)) if have(name))
