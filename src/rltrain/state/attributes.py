"""Saves and restores the plain attributes of a user's algorithm or callback, and names those that it cannot restore."""

import inspect
import math
import re
import types
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.schema import Schema
from rltrain.state.attribute_values import LOST, MAX_DEPTH, SCALARS, digest_of, leaves, restore, state_of
from rltrain.state.checksums import checksum, class_state
from rltrain.state.walk import Parts, walk
from rltrain.system.imports import own_code

_MODULE_INTERNALS = set(vars(nn.Module()))
_CONTAINERS = (dict, list, tuple, deque)
_MUTABLE = (Tensor, np.ndarray, dict, list, deque)  # two attributes may share one of these, and change it in place


class _Slot(NamedTuple):
    path: str  # such as "predictor.scale" or "averages[0]"
    holder: Any
    key: Any  # an attribute's name, or an index if the holder is a container
    value: Any

    def put(self, value: Any) -> bool:
        """Assign the value, and return whether that was possible."""
        if value is LOST or isinstance(self.holder, tuple | None):
            return value is self.value
        container = self.holder if isinstance(self.holder, _CONTAINERS) else vars(self.holder)
        container[self.key] = value  # type: ignore[index]
        return True


class Attributes:
    """The attributes of `root`, which has just been constructed.

    The parameters and buffers of `root` are left to its state_dict, and the modules of `saved_elsewhere` are left out.
    rltrain's own objects save themselves, so they are left out too, unless their class sets `has_options`.
    """

    def __init__(self, root: Any, device: torch.device, saved_elsewhere: nn.Module | None = None) -> None:
        self.root = root
        self.device = device
        self.saved_elsewhere = root if isinstance(root, nn.Module) else saved_elsewhere
        self.is_users_code = own_code(type(root))
        self.initial_digests = {path: digest_of(state_of(slot.value)) for path, slot in self._slots().items()}
        self.initial_checksums = self._checksums(path for path, digest in self.initial_digests.items() if digest)
        self.initial_names = {*map(self._name, self.initial_digests), *self.initial_checksums}

    def save(self) -> dict[str, Any]:
        values = {}
        first_paths: dict[int, str] = {}
        for path, slot in self._slots().items():
            state = state_of(slot.value)
            if digest := digest_of(state):
                first_path = first_paths.setdefault(id(slot.value), path)
                values[path] = {
                    "state": state,
                    "is_constant": digest == self.initial_digests.get(path),
                    "is_on_device": any(isinstance(leaf, Tensor) and not leaf.is_cpu for leaf in leaves(slot.value)),
                    "same_as": first_path if isinstance(slot.value, _MUTABLE) else path,
                }
        checksums = self._checksums(saved_paths=values)
        changed = [self._name(path) for path, entry in values.items() if not entry["is_constant"]]
        changed += [name for name, now in checksums.items() if self.initial_checksums.get(name) != now]
        added = sorted(set(changed) - self.initial_names)
        return {"values": values, "checksums": checksums, "changed": changed, "added": added}

    def save_other(self, twin: nn.Module) -> dict[str, Any]:
        """Save the attributes of `twin`, which began as `root` did, and follow that one from now on."""
        self.root = self.saved_elsewhere = twin
        return self.save()

    def load(self, saved: dict[str, Any]) -> str | None:
        """Restore the attributes, and return the name of one that is not as it was saved, if there is one."""
        return next(iter(self._load(saved)), None)

    def load_to_act(self, saved: dict[str, Any]) -> str | None:
        """Restore the attributes, and return the name of one that training changed or added and that is now lost.

        A policy that only acts is constructed without what only training needs, so other differences do not count.
        """
        needed = {*saved["added"], *self.initial_names.intersection(saved["changed"])}
        return next((name for name in self._load(saved) if name in needed), None)

    def load_own_arrays(self, saved: dict[str, Any], schedules: list[Tensor]) -> None:
        """Take another run's values of the tensors and arrays that a user's code keeps, as if they were buffers.

        A shipped class declares its own arrays by annotating them in its body, and those are left alone. So is a
        single number that never changed in the other run, since it is most likely one of that run's settings.
        """
        bases = [base for base in type(self.root).__mro__ if base.__module__.startswith("rltrain.")]
        declared = {name for base in bases for name in inspect.get_annotations(base)} & vars(self.root).keys()
        for path, slot in self._slots().items():
            entry = saved["values"].get(path)
            if entry is None or not isinstance(slot.value, Tensor | np.ndarray):
                continue
            is_shipped = re.split(r"[.\[]", path)[0] in declared or any(slot.value is tensor for tensor in schedules)
            is_setting = entry["is_constant"] and math.prod(slot.value.shape) == 1
            if not is_shipped and not is_setting:
                slot.put(self._restore(slot.value, entry))

    def _load(self, saved: dict[str, Any]) -> list[str]:
        slots = self._slots()
        loaded: dict[str, Any] = {}
        lost = []
        for path, entry in saved["values"].items():
            if entry["is_constant"] and path not in slots and isinstance(entry["state"][1], SCALARS):
                continue  # the class no longer has this option
            parent, _, name = path.rpartition(".")
            slot = slots.get(path) or _Slot(
                path, self._holders.get(parent) if name.isidentifier() else None, name, None
            )
            loaded[path] = self._value_for(path, slot.value, entry, loaded)
            if not slot.put(loaded[path]):
                lost.append(self._name(path))
        now = self._checksums(saved_paths=saved["values"])
        return lost + [name for name, before in saved["checksums"].items() if now.get(name) != before]

    def _value_for(self, path: str, current: Any, entry: dict[str, Any], loaded: dict[str, Any]) -> Any:
        if entry["same_as"] != path:
            return loaded[entry["same_as"]]
        saved_digest = digest_of(entry["state"])
        has_arrays = any(isinstance(leaf, Tensor | np.ndarray) for leaf in leaves(entry["state"]))
        if entry["is_constant"] and not has_arrays and self.initial_digests.get(path) != saved_digest:
            return LOST  # the object was constructed with another argument, and keeps it
        if isinstance(current, _MUTABLE) and any(current is other for other in loaded.values()):
            # These attributes shared one object at construction, but not in the checkpoint.
            return self._restore(None, entry)
        return current if digest_of(state_of(current)) == saved_digest else self._restore(current, entry)

    def _restore(self, current: Any, entry: dict[str, Any]) -> Any:
        return restore(current, entry["state"], self.device if entry["is_on_device"] else torch.device("cpu"))

    def _name(self, path: str) -> str:
        return f"{type(self.root).__name__}.{path}"

    def _checksums(self, saved_paths: Iterable[str]) -> dict[str, int]:
        """Return the checksums of what cannot be saved, and of the keys of the containers that were taken apart."""
        slots = self._slots()
        values = {self._name(path): _with_code(slots[path].value) for path in slots.keys() - saved_paths}
        values |= {self._name(path): keys for path, keys in self._keys.items()} | dict(class_state(type(self.root)))
        return {name: checksum(value, [self.root, self.saved_elsewhere]) for name, value in sorted(values.items())}

    def _slots(self) -> dict[str, _Slot]:
        """Find every value by its path. The objects and containers on the way are noted in `_holders` and `_keys`."""
        self._holders: dict[str, Any] = {}
        self._keys: dict[str, list[Any]] = {}
        skipped = [self.root]
        if self.saved_elsewhere:
            skipped += [*self.saved_elsewhere.modules(), *self.saved_elsewhere.parameters()]
        holders = self.root.named_modules() if isinstance(self.root, nn.Module) else [("", self.root)]
        roots = (part for path, holder in holders for part in self._slots_in(holder, path))
        return {slot.path: slot for slot, _ in walk(roots, self._parts_of, MAX_DEPTH, skipped)}

    def _parts_of(self, slot: _Slot, value: Any) -> Parts | None:
        """Take apart a container or a user's object, unless it can be saved whole."""
        is_users = hasattr(value, "__dict__") and self.is_users_code(type(value).__module__)
        has_parts = is_users or _has_options(value) or isinstance(value, (*_CONTAINERS, types.SimpleNamespace))
        return self._slots_in(value, slot.path) if has_parts and state_of(value) is None else None

    def _slots_in(self, holder: Any, path: str) -> Parts:
        if isinstance(holder, _CONTAINERS):
            items = dict(holder if isinstance(holder, dict) else enumerate(holder))
            self._keys[path] = list(items)
            slots = [_Slot(f"{path}[{key!r}]", holder, key, value) for key, value in items.items()]
        else:
            self._holders[path] = holder
            prefix = f"{path}." if path else ""
            slots = [_Slot(prefix + key, holder, key, value) for key, value in vars(holder).items()]
            is_users = self.is_users_code(type(holder).__module__) or isinstance(holder, types.SimpleNamespace)
            if not is_users and holder is not self.root:  # of a library's object, only the options that users set
                slots = [slot for slot in slots if isinstance(slot.value, SCALARS) and not slot.key.startswith("_")]
            if isinstance(holder, nn.Module):
                slots = [slot for slot in slots if slot.key not in _MODULE_INTERNALS]
                for key in sorted(holder._non_persistent_buffers_set):
                    slots.append(_Slot(prefix + key, holder._buffers, key, holder._buffers[key]))
        return [(slot, slot.value) for slot in slots if not _saves_itself(slot.value)]


def _has_options(value: Any) -> bool:
    return getattr(type(value), "has_options", False) is True


def _saves_itself(value: Any) -> bool:
    if isinstance(value, tuple | Schema | nn.Module) or _has_options(value):
        return False
    is_code = isinstance(value, types.FunctionType | types.MethodType)
    return str((value if is_code else type(value)).__module__).startswith("rltrain.")


def _with_code(value: Any) -> Any:
    """Add a function's name and bytecode, since a checksum alone sees only the values that it holds."""
    return value, getattr(value, "__qualname__", None), getattr(getattr(value, "__code__", None), "co_code", None)
