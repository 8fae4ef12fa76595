"""Converts, reads and checks a simulator's nested batches of arrays or tensors."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.envs.episode_info import holder_of, not_a_number
from rltrain.errors import InputError


def to_tensor(value: Any, device: torch.device | None = None) -> Tensor:
    """Convert a value to a tensor, which may share memory with the simulator's own buffer."""
    if not isinstance(value, Tensor):
        array = np.asarray(value)
        is_shareable = array.flags.writeable and min(array.strides, default=0) >= 0
        value = torch.from_numpy(array if is_shareable else array.copy())
    value = value.detach() if value.requires_grad else value
    if device is None or value.device == device:
        return value
    is_too_wide = value.dtype == torch.float64 and device.type not in ("cpu", "cuda")  # MPS has no float64
    return value.to(device, torch.float32 if is_too_wide else value.dtype)


def map_values(function: Callable[[Any], Any], batch: Any) -> Any:
    if hasattr(batch, "keys"):
        return {key: map_values(function, batch[key]) for key in batch.keys()}  # noqa: SIM118  a TensorDict
    if isinstance(batch, tuple):
        return tuple(map_values(function, part) for part in batch)
    return None if batch is None else function(batch)


def row_of(batch: Any, row: int) -> Any:
    """Return one env's part of a batch, in NumPy, as a single env would have returned it."""
    return map_values(lambda value: value[row].numpy(force=True) if isinstance(value, Tensor) else value[row], batch)


def info_column(info: Mapping[str, Any], key: str, done: Tensor) -> Tensor | None:
    """Return a copy of an info entry as [envs], with NaN for the envs that lack it, or None if all of them do."""
    column = _masked_column(info, key, done)
    if not isinstance(info.get("final_info"), Mapping):
        return column
    # For an env that was reset, the top-level entry is from the reset, and the step's entry is in final_info.
    column = None if column is None else column.masked_fill(done, torch.nan)
    final = _masked_column(info["final_info"], key, done)
    if final is None or column is None:
        return column if final is None else final
    return torch.where(final.isnan(), column, final)


def _masked_column(info: Mapping[str, Any], key: str, like: Tensor) -> Tensor | None:
    if (location := holder_of(info, key)) is None:
        return None
    holder, name = location
    try:
        values = holder[name]
        if isinstance(values, np.ndarray) and values.dtype.hasobject:  # Gymnasium batches np.bool_ as objects
            values = values.astype(np.float32)
        values = to_tensor(values, like.device).to(torch.float32, copy=True).reshape(-1).expand(len(like))
    except (TypeError, ValueError, RuntimeError):
        raise not_a_number(key, holder[name]) from None
    is_present = holder.get(f"_{name}")
    return values if is_present is None else values.masked_fill(~to_tensor(is_present, like.device), torch.nan)


@cache
def torch_type(dtype: Any) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


class Faults:
    """Checks values without waiting for a GPU, where a result stays until `raise_any`. On a CPU it raises at once."""

    def __init__(self) -> None:
        self.pending: dict[str, Tensor] = {}

    def check(self, is_wrong: Tensor, message: str) -> None:
        has_failed = is_wrong.any()
        if not has_failed.is_cpu:
            self.pending[message] = has_failed | self.pending[message] if message in self.pending else has_failed
        elif has_failed:
            raise InputError(message)

    def raise_any(self) -> None:
        pending, self.pending = self.pending, {}
        failures = torch.stack(list(pending.values())).tolist() if pending else []
        if any(failures):
            raise InputError(list(pending)[failures.index(True)])
