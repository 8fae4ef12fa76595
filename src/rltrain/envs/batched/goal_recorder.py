"""Records what hindsight must know of a batched simulator's step, in the columns of envs/goals/recorder.py."""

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
from rltrain.envs.goals.wrapper_trials import cannot_relabel, checked_rewards, copy_of, from_reward_outward, slope_of
from rltrain.spaces.agents import Spaces
from rltrain.spaces.observations import Arrays

FINAL_KEYS = ("final_info", "final_obs", "final_observation")


class BatchedGoalRecorder(GoalMethods):
    """Watches `step` in each layer, from the one that has `compute_reward` outward. Goals are read as observed."""

    def __init__(self, simulator: Simulator, spaces: Spaces) -> None:
        super().__init__(simulator.methods, spaces.observation_spaces[0], self._as_its_own)
        self.simulator = simulator
        self.layers = from_reward_outward(simulator.env)
        self.rewards: Arrays = {}
        self.below: tuple[Any, ...] = ()  # what the layer that last took a step returned
        self.got = np.zeros(0)  # a copy of its reward
        for number, layer in enumerate(self.layers if len(self.layers) > 1 else ()):
            if number and isinstance(layer, gym.vector.VectorObservationWrapper):
                raise cannot_relabel(layer, "it changes a batched simulator's observations")
            layer.step = partial(self._step, number, layer.step)

    def _as_its_own(self, array: np.ndarray) -> Any:
        device = self.simulator.tensor_device
        return array if device is None else to_tensor(array, device)

    def _step(self, number: int, step: Any, action: Any) -> Any:
        result = step(action)
        paid = to_numpy(result[1]).flatten()
        if not number:
            self.rewards = {"0/reward": paid}
        elif result[1] is not self.below[1] or not np.array_equal(paid, self.got):
            layer = self.layers[number]
            slope = slope_of(partial(self._paid_at_last_step, layer, action), self.got)
            if np.isnan(slope).any() and not isinstance(layer, gym.vector.VectorRewardWrapper):
                raise cannot_relabel(layer, "it is no VectorRewardWrapper, and does more than scale and add a term")
            self.rewards[f"0/wrapper/{number}"] = np.stack([self.got, paid, slope, np.ones_like(paid)], axis=1)
        self.below = result
        self.got = paid
        return result

    def _paid_at_last_step(self, layer: Any, action: Any, rewards: np.ndarray) -> np.ndarray:
        observation, reward, *outcome, info = self.below
        rewards = self._as_its_own(rewards.astype(np.float32).reshape(reward.shape))
        inner = copy_of(layer.env)
        inner.step = lambda _: (copy.copy(observation), rewards, *outcome, dict(info))
        return to_numpy(copy_of(layer, inner).step(action)[1]).ravel()

    def wrapper_rewards(self, number: int, new: np.ndarray, got: np.ndarray, paid: np.ndarray) -> np.ndarray:
        """Return what a reward wrapper pays for `new` rewards. For those that it `got`, it must still pay the same."""
        twin = copy_of(self.layers[number])
        rewards = self._as_its_own(np.concatenate([new, got]).astype(np.float32))
        return checked_rewards(twin, lambda: to_numpy(twin.rewards(rewards)), paid)

    def columns(self, info: Mapping[str, Any], done: Tensor) -> dict[str, Tensor]:
        """Return [envs, ...] for each column of the latest step, with NaN where an env has no such entry."""
        rewards = self.rewards if len(self.rewards) > 1 else {}
        columns = {name: to_tensor(column.astype(np.float32), done.device) for name, column in rewards.items()}
        return columns | _info_columns(info, done)


def _info_columns(info: Mapping[str, Any], done: Tensor) -> dict[str, Tensor]:
    columns = _columns({key: value for key, value in info.items() if key not in FINAL_KEYS}, done)
    if not isinstance(info.get("final_info"), Mapping):
        return columns
    # The rows that were reset have their reset's entries at the top.
    columns = {name: _only(~done, column) for name, column in columns.items()}
    for name, final in _columns(info["final_info"], done).items():
        final = _only(done, final)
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
            column = _only(to_tensor(mask[0][mask[1]], like.device), column)
        columns[f"0/info/{entry_name(path, kind, tuple(column.shape[1:]))}"] = column
    return columns


def _small_batch(value: Any, num_envs: int) -> Tensor | None:
    if isinstance(value, np.ndarray) and value.dtype.hasobject:  # as Gymnasium batches NumPy's booleans
        value = value.astype(bool) if all(isinstance(each, np.bool_ | None) for each in value.flat) else None
    is_numeric = isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in TYPES)
    if not is_numeric or value.shape[:1] != (num_envs,):
        return None
    batch = to_tensor(value)
    return batch if 0 < batch[0].numel() <= MAX_ENTRY_SIZE else None


def _only(rows: Tensor, column: Tensor) -> Tensor:
    return column.masked_fill(~rows.reshape(-1, *[1] * (column.dim() - 1)), torch.nan)
