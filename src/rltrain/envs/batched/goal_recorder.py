"""Records what hindsight replay needs to know about a simulator's step, in the columns of `GoalRecorder`."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from rltrain.envs.batched.simulator import Simulator
from rltrain.envs.batched.values import to_tensor
from rltrain.envs.episode_info import holder_of
from rltrain.envs.goals.methods import MAX_ENTRY_SIZE, TYPES, GoalMethods, entry_name, info_leaves, to_numpy
from rltrain.envs.goals.wrapper_trials import cannot_relabel, checked_rewards, copy_of, reward_layers, slope_of
from rltrain.spaces.agents import Spaces
from rltrain.spaces.observations import Arrays

FINAL_KEYS = ("final_info", "final_obs", "final_observation")


class BatchedGoalRecorder(GoalMethods):
    """Hooks `step` in the layer that has `compute_reward` and in its wrappers. Goals are read from observations."""

    def __init__(self, simulator: Simulator, spaces: Spaces) -> None:
        super().__init__(simulator.methods, spaces.observation_spaces[0], self._to_native)
        self.simulator = simulator
        self.layers = reward_layers(simulator.env)
        self.rewards: Arrays = {}
        self.inner_result: tuple[Any, ...] = ()  # the result of the last layer that was stepped
        self.inner_reward = np.zeros(0)  # a copy of its reward
        for number, layer in enumerate(self.layers if len(self.layers) > 1 else ()):
            if number and isinstance(layer, gym.vector.VectorObservationWrapper):
                raise cannot_relabel(layer, "it changes a batched simulator's observations")
            layer.step = partial(self._step, number, layer.step)

    def _to_native(self, array: np.ndarray) -> Any:
        device = self.simulator.tensor_device
        return array if device is None else to_tensor(array, device)

    def _step(self, number: int, step: Any, action: Any) -> Any:
        result = step(action)
        returned = to_numpy(result[1]).flatten()
        if not number:
            self.rewards = {"0/reward": returned}
        elif result[1] is not self.inner_result[1] or not np.array_equal(returned, self.inner_reward):
            layer = self.layers[number]
            slope = slope_of(partial(self._repeat_last_step, layer, action), self.inner_reward)
            if np.isnan(slope).any() and not isinstance(layer, gym.vector.VectorRewardWrapper):
                raise cannot_relabel(layer, "it is no VectorRewardWrapper, and does more than scale and add a term")
            record = self.inner_reward, returned, slope, np.ones_like(returned)
            self.rewards[f"0/wrapper/{number}"] = np.stack(record, axis=1)
        self.inner_result = result
        self.inner_reward = returned
        return result

    def _repeat_last_step(self, layer: Any, action: Any, rewards: np.ndarray) -> np.ndarray:
        observation, reward, *outcome, info = self.inner_result
        rewards = self._to_native(rewards.astype(np.float32).reshape(reward.shape))
        inner = copy_of(layer.env)
        inner.step = lambda _: (copy.copy(observation), rewards, *outcome, dict(info))
        return to_numpy(copy_of(layer, inner).step(action)[1]).ravel()

    def wrapper_rewards(self, number: int, new: np.ndarray, received: np.ndarray, returned: np.ndarray) -> np.ndarray:
        """Apply a reward wrapper to `new` rewards, and check that it still maps `received` to `returned`."""
        wrapper = copy_of(self.layers[number])
        rewards = self._to_native(np.concatenate([new, received]).astype(np.float32))
        return checked_rewards(wrapper, lambda: to_numpy(wrapper.rewards(rewards)), returned)

    def columns(self, info: Mapping[str, Any], done: Tensor) -> dict[str, Tensor]:
        """Return [envs, ...] for each column of the latest step, with NaN where an env has no such entry."""
        rewards = self.rewards if len(self.rewards) > 1 else {}
        columns = {name: to_tensor(column.astype(np.float32), done.device) for name, column in rewards.items()}
        return columns | _info_columns(info, done)


def _info_columns(info: Mapping[str, Any], done: Tensor) -> dict[str, Tensor]:
    columns = _columns({key: value for key, value in info.items() if key not in FINAL_KEYS}, done)
    if not isinstance(info.get("final_info"), Mapping):
        return columns
    # For an env that was reset, the top-level entries are from the reset, and the step's are in final_info.
    columns = {name: _nan_outside(~done, column) for name, column in columns.items()}
    for name, final in _columns(info["final_info"], done).items():
        final = _nan_outside(done, final)
        columns[name] = torch.where(final.isnan(), columns.get(name, final), final)
    return columns


def _columns(info: Mapping[str, Any], like: Tensor) -> dict[str, Tensor]:
    columns = {}
    for path, value in info_leaves(info):
        if path[-1].startswith("_") or (batch := _small_batch(value, len(like))) is None:
            continue
        kind = "b" if batch.dtype == torch.bool else "f" if batch.is_floating_point() else "i"
        column = batch.to(like.device, torch.float32, copy=True)
        if mask := holder_of(info, ".".join([*path[:-1], f"_{path[-1]}"])):
            column = _nan_outside(to_tensor(mask[0][mask[1]], like.device), column)
        columns[f"0/info/{entry_name(path, kind, tuple(column.shape[1:]))}"] = column
    return columns


def _small_batch(value: Any, num_envs: int) -> Tensor | None:
    if isinstance(value, np.ndarray) and value.dtype.hasobject:  # Gymnasium batches np.bool_ as objects
        value = value.astype(bool) if all(isinstance(flag, np.bool_ | None) for flag in value.flat) else None
    is_numeric = isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in TYPES)
    if not is_numeric or value.shape[:1] != (num_envs,):
        return None
    batch = to_tensor(value)
    return batch if 0 < batch[0].numel() <= MAX_ENTRY_SIZE else None


def _nan_outside(rows: Tensor, column: Tensor) -> Tensor:
    return column.masked_fill(~rows.reshape(-1, *[1] * (column.dim() - 1)), torch.nan)
