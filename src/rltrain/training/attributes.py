"""Saves what a user's algorithm or callback keeps in plain attributes, and tells what it could not bring back."""

import functools
import random
import types
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.envs.fingerprint import checksum, class_state
from rltrain.errors import InputError
from rltrain.runs.archive import digest
from rltrain.runs.encoding import encode
from rltrain.schema import Schema
from rltrain.system.imports import own_code

MAX_DEPTH = 8

_MODULE_INTERNALS = set(vars(nn.Module()))
_SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)


class _Slot(NamedTuple):
    holder: Any
    key: Any  # an attribute's name; or an index, if the holder is a container
    value: Any


class Attributes:
    """Only what has changed since `root` was handed over is saved: its constructor brings back the rest.

    The parameters and buffers of a root that is a module are left to its own state_dict.
    """

    def __init__(self, root: Any, device: torch.device) -> None:
        self.root = root
        self.device = device
        self.is_own = own_code(type(root))
        self.at_first = {path: _digest(slot.value) for path, slot in self._slots().items()}

    def save(self) -> dict[str, Any]:
        values = {}
        on_device = []
        checksums = {}
        for path, slot in self._slots().items():
            if (now := _digest(slot.value)) is None:
                checksums[path] = checksum(slot.value, [self.root])
            elif now != self.at_first.get(path):
                self.at_first.pop(path, None)
                values[path] = _state(slot.value)
                on_device += [path] * _is_on_device(slot.value)
        checksums |= self._class_checksums()
        return {"values": values, "on_device": on_device, "checksums": checksums}

    def load(self, saved: dict[str, Any]) -> str | None:
        """Returns the name of something that is not as it was saved."""
        slots = self._slots()
        holders = {"": self.root} | dict(self._objects)
        lost = []
        for path, state in saved["values"].items():
            self.at_first.pop(path, None)
            parent, _, name = path.rpartition(".")
            slot = slots.get(path) or _Slot(holders.get(parent) if name.isidentifier() else None, name, None)
            device = self.device if path in saved["on_device"] else torch.device("cpu")
            if not _put_back(slot, state, device):
                lost.append(f"{type(self.root).__name__}.{path}")
        slots = self._slots()
        now = self._class_checksums()
        for path, before in saved["checksums"].items():
            if path in slots and checksum(slots[path].value, [self.root]) != before:
                lost.append(f"{type(self.root).__name__}.{path}")
            elif path.startswith(":") and now.get(path, before) != before:
                lost.append(path[1:])
            elif path not in slots and not path.startswith(":") and before != checksum(iter(()), []):
                lost.append(f"{type(self.root).__name__}.{path}")
        return next(iter(lost), None)

    def _class_checksums(self) -> dict[str, int]:
        return {f":{name}": checksum(value, [self.root]) for name, value in class_state(type(self.root))}

    def _slots(self) -> dict[str, _Slot]:
        """By path, as in "predictor.scale" and "averages[0]"."""
        self._objects: list[tuple[str, Any]] = []
        if not isinstance(self.root, nn.Module):
            return dict(self._within(self.root, "", {id(self.root)}, 0))
        modules = dict(self.root.named_modules())
        visited = {id(each) for each in modules.values()} | {id(each) for each in self.root.parameters()}
        own = {path: module for path, module in modules.items() if not path or self.is_own(type(module).__module__)}
        return {name: slot for path, module in own.items() for name, slot in self._within(module, path, visited, 0)}

    def _within(self, holder: Any, path: str, visited: set[int], depth: int) -> Iterator[tuple[str, _Slot]]:
        if isinstance(holder, dict | list | tuple | deque):
            entries = holder.items() if isinstance(holder, dict) else enumerate(holder)
            named = [(f"{path}[{key!r}]", key, value) for key, value in entries]
        else:
            self._objects.append((path, holder))
            skipped = _MODULE_INTERNALS if isinstance(holder, nn.Module) else ()
            named = [
                (f"{path}.{key}".lstrip("."), key, each) for key, each in vars(holder).items() if key not in skipped
            ]
        for name, key, value in named:
            if id(value) in visited or _is_rltrains(value):
                continue
            if depth < MAX_DEPTH and _state(value) is _UNSAVED and self._has_parts(value):
                visited.add(id(value))
                yield from self._within(value, name, visited, depth + 1)
            else:
                yield name, _Slot(holder, key, value)

    def _has_parts(self, value: Any) -> bool:
        if isinstance(value, dict | list | tuple | deque | types.SimpleNamespace):
            return True
        return hasattr(value, "__dict__") and self.is_own(type(value).__module__)


_UNSAVED = object()


def _is_rltrains(value: Any) -> bool:
    """Its own objects see to their state themselves."""
    if isinstance(value, tuple | Schema):
        return False
    is_code = isinstance(value, types.FunctionType | types.MethodType)
    return str((value if is_code else type(value)).__module__).startswith("rltrain.")


def _is_plain(value: Any, depth: int = MAX_DEPTH) -> bool:
    if isinstance(value, dict):
        return depth > 0 and all(_is_plain(each, depth - 1) for pair in value.items() for each in pair)
    if isinstance(value, list | deque | set | frozenset) or type(value) is tuple:
        return depth > 0 and all(_is_plain(each, depth - 1) for each in value)
    is_array = isinstance(value, Tensor) or (isinstance(value, np.ndarray) and not value.dtype.hasobject)
    return is_array or (isinstance(value, _SCALARS) and type(value).__module__ in ("builtins", "numpy"))


def has_state_dict(value: Any) -> bool:
    return all(callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict"))


def _state(value: Any) -> Any:
    """A plain value as it is, and anything else that can be saved as ("$state", its state)."""
    if _is_plain(value):
        return value
    if has_state_dict(value):
        return "$state", value.state_dict()
    if isinstance(value, np.random.Generator):
        return "$state", value.bit_generator.state
    if isinstance(value, np.random.RandomState | torch.Generator):
        return "$state", value.get_state()
    return ("$state", value.getstate()) if type(value) is random.Random else _UNSAVED


def _digest(value: Any) -> str | None:
    """None if it cannot be saved."""
    if (state := _state(value)) is _UNSAVED:
        return None
    try:
        text, tensors = encode({"": state})
    except InputError:
        return None
    return digest(tensors, text)


def _is_on_device(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | deque):
        return any(map(_is_on_device, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor) and not value.is_cpu


def _put_back(slot: _Slot, state: Any, device: torch.device) -> bool:
    holder, key, present = slot
    if type(state) is tuple and len(state) == 2 and isinstance(state[0], str) and state[0] == "$state":
        return _load_state(present, state[1])
    value = _restored(present, state, device)
    if value is present and value is not None:
        return True
    if holder is None or isinstance(holder, tuple):
        return False
    if isinstance(holder, dict | list | deque):
        holder[key] = value
    else:
        vars(holder)[key] = value
    return True


def _load_state(present: Any, state: Any) -> bool:
    if has_state_dict(present):
        present.load_state_dict(state)
    elif isinstance(present, np.random.Generator):
        present.bit_generator.state = state
    elif isinstance(present, np.random.RandomState | torch.Generator):
        present.set_state(state)
    elif isinstance(present, random.Random):
        present.setstate(state)
    else:
        return False
    return True


def _restored(present: Any, saved: Any, device: torch.device) -> Any:
    """In place wherever it can be, since others may hold the same tensor or container."""
    restored = functools.partial(_restored, device=device)
    if isinstance(saved, Tensor):
        if isinstance(present, Tensor) and (present.shape, present.dtype) == (saved.shape, saved.dtype):
            present.detach().copy_(saved)
            return present
        return saved.to(device)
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
