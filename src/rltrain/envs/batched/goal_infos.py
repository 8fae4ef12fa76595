"""What hindsight reads from a batched simulator: its info entries, and its methods for goals."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from rltrain.envs.batched.simulator import Simulator
from rltrain.envs.batched.values import to_tensor
from rltrain.envs.episode_info import holder_of
from rltrain.envs.goal_methods import MAX_ENTRY_SIZE, TYPES, GoalMethods, entry_name, info_leaves
from rltrain.envs.layers import layers
from rltrain.envs.wrapper_trials import cannot_relabel
from rltrain.spaces.agents import Spaces

FINAL_KEYS = ("final_info", "final_obs", "final_observation")


def goal_methods(simulator: Simulator, spaces: Spaces) -> GoalMethods:
    """A simulator's wrappers are not watched, so those that hindsight could not account for are refused."""
    for layer in layers(simulator.env):
        if hasattr(type(layer), "compute_reward"):
            break
        if isinstance(layer, gym.vector.VectorObservationWrapper | gym.wrappers.vector.ClipReward):
            raise cannot_relabel(layer, "it changes a batched simulator's observations or clips its rewards")

    def convert(array: np.ndarray) -> Any:
        return array if simulator.tensor_device is None else to_tensor(array, simulator.tensor_device)

    return GoalMethods(simulator.methods, spaces.observation_spaces[0], convert)


def goal_columns(info: Mapping[str, Any], done: Tensor) -> dict[str, Tensor]:
    """Return [envs, ...] for each small numeric entry of the step that ended as `done` says, with NaN for none."""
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
