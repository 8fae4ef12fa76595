"""Saves and loads the state that an env and its wrappers keep across resets, through their `state_dict` methods."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.envs.wrappers.layers import layers
from rltrain.errors import InputError
from rltrain.state.walk import has_state_dict

# Gymnasium's wrappers have no `state_dict`. These are their attributes that survive a reset.
_GYMNASIUM_STATE = {
    gym.wrappers.NormalizeObservation: ("obs_rms.mean", "obs_rms.var", "obs_rms.count"),
    gym.wrappers.NormalizeReward: ("return_rms.mean", "return_rms.var", "return_rms.count", "discounted_reward"),
    gym.wrappers.MaxAndSkipObservation: ("_obs_buffer",),
    gym.wrappers.AtariPreprocessing: ("obs_buffer",),
}

# It maps the depth of each layer that has state to that state and the layer's class name.
LastingState = dict[str, dict[str, Any]]


def _known_attributes(layer: Any) -> Iterator[tuple[str, Any, str]]:
    """Yield the dotted path, the owner and the name of each attribute that `_GYMNASIUM_STATE` lists for this layer."""
    for kind, paths in _GYMNASIUM_STATE.items():
        for path in paths if isinstance(layer, kind) else ():
            owner, _, name = path.rpartition(".")
            yield path, getattr(layer, owner) if owner else layer, name


def read_state(env: Any) -> LastingState:
    """Return a copy of every layer's state."""
    states = {}
    for depth, layer in enumerate(layers(env)):
        entry = {path: getattr(owner, name) for path, owner, name in _known_attributes(layer)}
        if has_state_dict(layer):
            entry["state_dict"] = layer.state_dict()
            check_plain(entry["state_dict"], f"{type(layer).__name__}.state_dict()")
        if entry:
            states[str(depth)] = copy.deepcopy(entry) | {"class": type(layer).__name__}
    return states


def write_state(env: Any, state: LastingState) -> None:
    """Load the state into the layers. A layer that had no state when it was saved is left unchanged."""
    for depth, layer in enumerate(layers(env)):
        entry = copy.deepcopy(state.get(str(depth), {}))
        if entry.get("class") != type(layer).__name__:
            continue
        for path, owner, name in _known_attributes(layer):
            setattr(owner, name, entry[path])
        if "state_dict" in entry and has_state_dict(layer):
            layer.load_state_dict(_to_original_devices(entry["state_dict"], layer.state_dict()))


def _to_original_devices(saved: Any, current: Any) -> Any:
    """Move each saved tensor from the CPU, where a checkpoint loads it, to the device of the layer's current one."""
    if isinstance(saved, dict) and isinstance(current, dict):
        return {key: _to_original_devices(part, current.get(key)) for key, part in saved.items()}
    if type(saved) in (list, tuple) and isinstance(current, list | tuple) and len(saved) == len(current):
        return type(saved)(map(_to_original_devices, saved, current))
    return saved.to(current.device) if _is_tensor(saved) and _is_tensor(current) else saved


def _is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def check_plain(value: Any, where: str) -> None:
    """Refuse a value that a checkpoint cannot hold, so that the error comes before the first checkpoint."""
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
