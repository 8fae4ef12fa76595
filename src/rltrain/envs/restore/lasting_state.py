"""What an env and its wrappers keep across resets, through their `state_dict` and `load_state_dict`."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.envs.wrappers.layers import layers
from rltrain.errors import InputError
from rltrain.state.walk import has_state_dict

# Gymnasium's wrappers have no such methods. These are the attributes of theirs that outlive a reset.
_GYMNASIUM_STATE = {
    gym.wrappers.NormalizeObservation: ("obs_rms.mean", "obs_rms.var", "obs_rms.count"),
    gym.wrappers.NormalizeReward: ("return_rms.mean", "return_rms.var", "return_rms.count", "discounted_reward"),
    gym.wrappers.MaxAndSkipObservation: ("_obs_buffer",),
    gym.wrappers.AtariPreprocessing: ("obs_buffer",),
}

# For each layer that has state, by its depth: its name, and that state.
LastingState = dict[str, dict[str, Any]]


def _known_attributes(layer: Any) -> Iterator[tuple[str, Any, str]]:
    """Each one's path, holder and name."""
    for kind, paths in _GYMNASIUM_STATE.items():
        for path in paths if isinstance(layer, kind) else ():
            holder, _, name = path.rpartition(".")
            yield path, getattr(layer, holder) if holder else layer, name


def read_state(env: Any) -> LastingState:
    """A copy, which later steps leave alone."""
    found = {}
    for depth, layer in enumerate(layers(env)):
        entry = {path: getattr(holder, name) for path, holder, name in _known_attributes(layer)}
        if has_state_dict(layer):
            entry["state_dict"] = layer.state_dict()
            check_plain(entry["state_dict"], f"{type(layer).__name__}.state_dict()")
        if entry:
            found[str(depth)] = copy.deepcopy(entry) | {"class": type(layer).__name__}
    return found


def write_state(env: Any, state: LastingState) -> None:
    """A layer that had no state when it was saved is left as it is."""
    for depth, layer in enumerate(layers(env)):
        entry = copy.deepcopy(state.get(str(depth), {}))
        if entry.get("class") != type(layer).__name__:
            continue
        for path, holder, name in _known_attributes(layer):
            setattr(holder, name, entry[path])
        if "state_dict" in entry and has_state_dict(layer):
            layer.load_state_dict(_on_own_devices(entry["state_dict"], layer.state_dict()))


def _on_own_devices(saved: Any, present: Any) -> Any:
    """A checkpoint gives every tensor back on the host."""
    if isinstance(saved, dict) and isinstance(present, dict):
        return {key: _on_own_devices(part, present.get(key)) for key, part in saved.items()}
    if type(saved) in (list, tuple) and isinstance(present, list | tuple) and len(saved) == len(present):
        return type(saved)(map(_on_own_devices, saved, present))
    return saved.to(present.device) if _is_tensor(saved) and _is_tensor(present) else saved


def _is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def check_plain(value: Any, where: str) -> None:
    """Now, rather than at the first checkpoint."""
    if isinstance(value, dict):
        for key, part in value.items():
            check_plain(key, f"a key of {where}")
            check_plain(part, f"{where}[{key!r}]")
    elif isinstance(value, list | tuple):
        for index, part in enumerate(value):
            check_plain(part, f"{where}[{index}]")
    elif not (
        isinstance(value, bool | int | float | str | None)
        or (isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf")
        or _is_tensor(value)
    ):
        raise InputError(
            f"{where} is a {type(value).__name__}, which a checkpoint cannot hold. "
            "Use numbers, text, numeric arrays, tensors, and dicts, lists and tuples of those."
        )
