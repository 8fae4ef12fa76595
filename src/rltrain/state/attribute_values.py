"""One attribute of a user's object as a checkpoint holds it, and back."""

import builtins
import functools
import random
from collections import Counter, OrderedDict, defaultdict, deque
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.checkpoint.archive import digest
from rltrain.envs.restore.lasting_state import has_state_dict
from rltrain.errors import InputError
from rltrain.state.encoding import encode

MAX_DEPTH = 8
SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)
# What `restore` gives where it cannot.
LOST = object()


def state_of(value: Any) -> tuple[str, Any] | None:
    """How it is saved, and as what. None if it cannot be."""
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
    """None if a checkpoint cannot hold it."""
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
        return depth > 0 and all(_is_plain(each, depth - 1) for pair in value.items() for each in pair)
    if isinstance(value, list | deque | set | frozenset) or type(value) is tuple:
        return depth > 0 and all(_is_plain(each, depth - 1) for each in value)
    is_array = isinstance(value, Tensor) or (isinstance(value, np.ndarray) and not value.dtype.hasobject)
    return is_array or (isinstance(value, SCALARS) and type(value).__module__ in ("builtins", "numpy"))


def _kind_of_mapping(value: Any) -> str:
    """A checkpoint gives every mapping back as a dict."""
    if isinstance(value, defaultdict):
        return f"defaultdict {getattr(value.default_factory, '__name__', '')}"
    return type(value).__name__ if isinstance(value, dict) and type(value) is not dict else "plain"


def _new_mapping(kind: str) -> Any:
    name, _, factory = kind.partition(" ")
    if factory in ("int", "float", "list", "set", "dict"):
        return defaultdict(getattr(builtins, factory))
    return {"Counter": Counter(), "OrderedDict": OrderedDict()}.get(name, LOST)


def restore(present: Any, state: tuple[str, Any], device: torch.device) -> Any:
    """The value that `state_of` gave this state: `present` itself wherever it can be, changed in place."""
    kind, content = state
    if kind == "enum":
        return type(present).__members__.get(content, LOST) if isinstance(present, Enum) else LOST
    if kind == "state":
        return _load_state(present, content)
    if kind != "plain" and not isinstance(present, dict) and (present := _new_mapping(kind)) is LOST:
        return LOST
    return _restored(present, content, device)


def _load_state(present: Any, state: Any) -> Any:
    if isinstance(present, np.random.Generator):
        present.bit_generator.state = state
    elif isinstance(present, np.random.RandomState | torch.Generator):
        present.set_state(state)
    elif isinstance(present, random.Random):
        present.setstate(state)
    elif callable(getattr(type(present), "load_state_dict", None)):
        present.load_state_dict(state)
    else:
        return LOST
    return present


def _restored(present: Any, saved: Any, device: torch.device) -> Any:
    """Others may hold the same tensor or container."""
    restored = functools.partial(_restored, device=device)
    if isinstance(saved, Tensor):
        if isinstance(present, Tensor) and (present.shape, present.dtype) == (saved.shape, saved.dtype):
            present.detach().copy_(saved)
            return present
        return saved.to(device)
    if isinstance(saved, np.ndarray) and isinstance(present, np.ndarray) and present.flags.writeable:
        if (present.shape, present.dtype) != (saved.shape, saved.dtype):
            return saved
        present[...] = saved
        return present
    if isinstance(saved, dict):
        target = present if isinstance(present, dict) else {}
        parts = {
            key: restored(target[key] if isinstance(target, defaultdict) else target.get(key), part)
            for key, part in saved.items()
        }
        target.clear()
        for key, part in parts.items():
            target[key] = part
        return target
    if isinstance(saved, list | tuple | deque):
        is_alike = isinstance(present, type(saved))
        own = list(present) if is_alike and len(present) == len(saved) else [None] * len(saved)
        if len(set(map(id, own))) < len(own):  # one tensor that stands in several places cannot take several values
            own = [None] * len(saved)
        items = list(map(restored, own, saved))
        if isinstance(saved, tuple):
            return tuple(items)
        sequence = present if is_alike else saved
        sequence.clear()
        sequence.extend(items)
        return sequence
    return saved
