"""Converts one attribute of a user's object to the form that a checkpoint holds, and back."""

import builtins
import random
from collections import Counter, OrderedDict, defaultdict, deque
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.errors import InputError
from rltrain.state.encoding import digest, encode
from rltrain.state.walk import has_state_dict

MAX_DEPTH = 8
SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)
LOST = object()  # what `restore` returns for a value that it cannot restore


def state_of(value: Any) -> tuple[str, Any] | None:
    """Return the kind of a value and what a checkpoint holds for it, or None if it cannot be saved."""
    if isinstance(value, Enum):
        return "enum", value.name
    if _is_plain(value):
        return _kind_of_mapping(value), value
    if has_state_dict(value):
        return "state", value.state_dict()
    if isinstance(value, np.random.Generator):
        return "state", value.bit_generator.state
    if isinstance(value, np.random.RandomState | torch.Generator):
        return "state", value.get_state()
    return ("state", value.getstate()) if type(value) is random.Random else None


def digest_of(state: tuple[str, Any] | None) -> str | None:
    """Return the SHA-256 of a state, or None if a checkpoint cannot hold it."""
    if state is None:
        return None
    try:
        text, tensors = encode({"": state})
    except InputError:
        return None
    return digest(tensors, text)


def leaves(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple | deque):
        return [leaf for part in (value.values() if isinstance(value, dict) else value) for leaf in leaves(part)]
    return [value]


def _is_plain(value: Any, depth: int = MAX_DEPTH) -> bool:
    if isinstance(value, dict):
        return depth > 0 and all(_is_plain(part, depth - 1) for pair in value.items() for part in pair)
    if isinstance(value, list | deque | set | frozenset) or type(value) is tuple:
        return depth > 0 and all(_is_plain(part, depth - 1) for part in value)
    is_array = isinstance(value, Tensor) or (isinstance(value, np.ndarray) and not value.dtype.hasobject)
    return is_array or (isinstance(value, SCALARS) and type(value).__module__ in ("builtins", "numpy"))


def _kind_of_mapping(value: Any) -> str:
    """Name the type of a mapping, since a checkpoint returns every mapping as a dict."""
    if isinstance(value, defaultdict):
        return f"defaultdict {getattr(value.default_factory, '__name__', '')}"
    return type(value).__name__ if isinstance(value, dict) and type(value) is not dict else "plain"


def _new_mapping(kind: str) -> Any:
    name, _, factory = kind.partition(" ")
    if factory in ("int", "float", "list", "set", "dict"):
        return defaultdict(getattr(builtins, factory))
    return {"Counter": Counter(), "OrderedDict": OrderedDict()}.get(name, LOST)


def restore(current: Any, state: tuple[str, Any], device: torch.device) -> Any:
    """Return the value that had this state. Wherever possible, that is `current`, changed in place."""
    kind, content = state
    if kind == "enum":
        return type(current).__members__.get(content, LOST) if isinstance(current, Enum) else LOST
    if kind == "state":
        return _load_state(current, content)
    if kind != "plain" and not isinstance(current, dict) and (current := _new_mapping(kind)) is LOST:
        return LOST
    return _restore_plain(current, content, device)


def _load_state(current: Any, state: Any) -> Any:
    if isinstance(current, np.random.Generator):
        current.bit_generator.state = state
    elif isinstance(current, np.random.RandomState | torch.Generator):
        current.set_state(state)
    elif isinstance(current, random.Random):
        current.setstate(state)
    elif callable(getattr(type(current), "load_state_dict", None)):
        current.load_state_dict(state)
    else:
        return LOST
    return current


def _restore_plain(current: Any, saved: Any, device: torch.device) -> Any:
    """Restore a tensor, array or container in place if possible, since other objects may refer to it."""
    if isinstance(saved, Tensor):
        if isinstance(current, Tensor) and (current.shape, current.dtype) == (saved.shape, saved.dtype):
            current.detach().copy_(saved)
            return current
        return saved.to(device)
    if isinstance(saved, np.ndarray) and isinstance(current, np.ndarray):
        if current.flags.writeable and (current.shape, current.dtype) == (saved.shape, saved.dtype):
            current[...] = saved
            return current
        return saved
    if isinstance(saved, dict):
        target = current if isinstance(current, dict) else {}
        look_up = target.__getitem__ if isinstance(target, defaultdict) else target.get
        parts = {key: _restore_plain(look_up(key), part, device) for key, part in saved.items()}
        target.clear()
        for key, part in parts.items():
            target[key] = part
        return target
    if isinstance(saved, list | tuple | deque):
        is_alike = isinstance(current, type(saved))
        old_items = list(current) if is_alike and len(current) == len(saved) else [None] * len(saved)
        if len(set(map(id, old_items))) < len(old_items):  # one tensor cannot take several values
            old_items = [None] * len(saved)
        items = [_restore_plain(old, part, device) for old, part in zip(old_items, saved)]
        if isinstance(saved, tuple):
            return tuple(items)
        sequence = current if is_alike else saved
        sequence.clear()
        sequence.extend(items)
        return sequence
    return saved
