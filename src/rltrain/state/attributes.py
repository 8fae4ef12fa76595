"""Saves what a user's algorithm or callback keeps in plain attributes, and tells what it could not bring back."""

import dis
import math
import re
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.envs.restore.fingerprint import checksum, class_state
from rltrain.optim.optimizer import Optimizer
from rltrain.schema import Schema
from rltrain.state.attribute_values import LOST, MAX_DEPTH, SCALARS, digest_of, leaves, restore, state_of
from rltrain.system.imports import own_code

_MODULE_INTERNALS = set(vars(nn.Module()))
_CONTAINERS = (dict, list, tuple, deque)
_SHARED = (Tensor, np.ndarray, dict, list, deque)  # which two attributes may both change in place


class _Slot(NamedTuple):
    holder: Any
    key: Any  # an attribute's name; or an index, if the holder is a container
    value: Any

    def put(self, value: Any) -> bool:
        if value is LOST or (value is not self.value and isinstance(self.holder, tuple | None)):
            return False
        if isinstance(self.holder, dict | list | deque):
            self.holder[self.key] = value
        elif not isinstance(self.holder, tuple | None):
            vars(self.holder)[self.key] = value
        return True


class Attributes:
    """`root` has just been constructed. If it is a module, its parameters and buffers are left to its state_dict.

    The modules of `saved_elsewhere` are left out too.
    """

    def __init__(self, root: Any, device: torch.device, saved_elsewhere: nn.Module | None = None) -> None:
        self.root = root
        self.device = device
        self.saved_elsewhere = root if isinstance(root, nn.Module) else saved_elsewhere
        self.is_own = own_code(type(root))
        self.at_first = {path: digest_of(state_of(slot.value)) for path, slot in self._slots().items()}
        self.first_checksums = self._checksums(skipped=[path for path, digest in self.at_first.items() if digest])

    def save(self) -> dict[str, Any]:
        values = {}
        first_paths: dict[int, str] = {}
        for path, slot in self._slots().items():
            if (now := digest_of(state := state_of(slot.value))) is not None:
                values[path] = {
                    "state": state,
                    "is_constant": now == self.at_first.get(path),
                    "is_on_device": any(isinstance(each, Tensor) and not each.is_cpu for each in leaves(slot.value)),
                    "same_as": first_paths.setdefault(id(slot.value), path)
                    if isinstance(slot.value, _SHARED)
                    else path,
                }
        checksums = self._checksums(skipped=values)
        changed = [self._name(path) for path, entry in values.items() if not entry["is_constant"]]
        changed += [name for name, now in checksums.items() if self.first_checksums.get(name) != now]
        added = sorted(set(changed) - self._constructed())
        return {"values": values, "checksums": checksums, "changed": changed, "added": added}

    def _constructed(self) -> set[str]:
        return {*map(self._name, self.at_first), *self.first_checksums}

    def load(self, saved: dict[str, Any]) -> str | None:
        """Returns the name of something that is not as it was saved."""
        return next(iter(self._load(saved)), None)

    def load_to_act(self, saved: dict[str, Any]) -> str | None:
        """Returns the name of something that training changed or added, and that cannot be brought back.

        A policy that only acts is constructed without what only training needs, so other differences do not count.
        """
        needed = {*saved["added"], *self._constructed().intersection(saved["changed"])}
        return next((name for name in self._load(saved) if name in needed), None)

    def _load(self, saved: dict[str, Any]) -> list[str]:
        slots = self._slots()
        loaded: dict[str, Any] = {}
        lost = []
        for path, entry in saved["values"].items():
            if entry["is_constant"] and path not in slots and isinstance(entry["state"][1], SCALARS):
                continue  # an option that the class no longer has, as after an upgrade of rltrain
            parent, _, name = path.rpartition(".")
            slot = slots.get(path) or _Slot(self._holders.get(parent) if name.isidentifier() else None, name, None)
            loaded[path] = self._value_for(path, slot.value, entry, loaded)
            if not slot.put(loaded[path]):
                lost.append(self._name(path))
        now = self._checksums(skipped=saved["values"])
        return lost + [name for name, before in saved["checksums"].items() if now.get(name) != before]

    def load_own_arrays(self, saved: dict[str, Any], schedules: list[Tensor]) -> None:
        """Take another run's values of the tensors and arrays that a user's code keeps, as if they were buffers.

        A single number that never changed there is left alone, since it is most likely one of that run's settings.
        """
        shipped = {name for name in _assigned_by_rltrain(type(self.root)) if name in vars(self.root)}
        for path, slot in self._slots().items():
            entry = saved["values"].get(path)
            if entry is None or not isinstance(slot.value, Tensor | np.ndarray):
                continue
            is_shipped = re.split(r"[.\[]", path)[0] in shipped or any(slot.value is each for each in schedules)
            is_setting = entry["is_constant"] and math.prod(slot.value.shape) == 1
            if not is_shipped and not is_setting:
                device = self.device if entry["is_on_device"] else torch.device("cpu")
                slot.put(restore(slot.value, entry["state"], device))

    def _value_for(self, path: str, present: Any, entry: dict[str, Any], loaded: dict[str, Any]) -> Any:
        if entry["same_as"] != path:
            return loaded[entry["same_as"]]
        before = digest_of(entry["state"])
        has_arrays = any(isinstance(each, Tensor | np.ndarray) for each in leaves(entry["state"]))
        if entry["is_constant"] and not has_arrays and self.at_first.get(path) != before:
            return LOST  # it was constructed with another argument, which stays
        if isinstance(present, _SHARED) and any(present is other for other in loaded.values()):
            present = None  # the two began as one, and have parted
        elif digest_of(state_of(present)) == before:
            return present
        return restore(present, entry["state"], self.device if entry["is_on_device"] else torch.device("cpu"))

    def _name(self, path: str) -> str:
        return f"{type(self.root).__name__}.{path}"

    def _checksums(self, skipped: Iterable[str]) -> dict[str, int]:
        """Of what cannot be saved, and of the keys of the containers that were taken apart."""
        slots = self._slots()
        values = {self._name(path): _identified(slots[path].value) for path in slots.keys() - skipped}
        values |= {self._name(path): keys for path, keys in self._keys.items()} | dict(class_state(type(self.root)))
        return {name: checksum(value, [self.root, self.saved_elsewhere]) for name, value in sorted(values.items())}

    def _slots(self) -> dict[str, _Slot]:
        """By path, as in "predictor.scale" and "averages[0]"."""
        self._holders: dict[str, Any] = {}
        self._keys: dict[str, list[Any]] = {}
        live = self.saved_elsewhere
        visited = {
            id(each) for each in (self.root, *(live.modules() if live else ()), *(live.parameters() if live else ()))
        }
        holders = dict(self.root.named_modules()) if isinstance(self.root, nn.Module) else {"": self.root}
        return {name: slot for path, each in holders.items() for name, slot in self._within(each, path, visited, 0)}

    def _within(self, holder: Any, path: str, visited: set[int], depth: int) -> Iterator[tuple[str, _Slot]]:
        for name, slot in self._entries(holder, path):
            value = slot.value
            if id(value) in visited or _keeps_its_own_state(value):
                continue
            if depth < MAX_DEPTH and state_of(value) is None and self._has_parts(value):
                visited.add(id(value))
                yield from self._within(value, name, visited, depth + 1)
            else:
                yield name, slot

    def _entries(self, holder: Any, path: str) -> list[tuple[str, _Slot]]:
        if isinstance(holder, _CONTAINERS):
            items = dict(holder if isinstance(holder, dict) else enumerate(holder))
            self._keys[path] = list(items)
            return [(f"{path}[{key!r}]", _Slot(holder, key, value)) for key, value in items.items()]
        self._holders[path] = holder
        slots = [_Slot(holder, key, value) for key, value in vars(holder).items()]
        if not (
            holder is self.root or self.is_own(type(holder).__module__) or isinstance(holder, types.SimpleNamespace)
        ):
            # Of a library's layer or optimiser, only the options that a user may set.
            slots = [slot for slot in slots if isinstance(slot.value, SCALARS) and not slot.key.startswith("_")]
        if isinstance(holder, nn.Module):
            slots = [slot for slot in slots if slot.key not in _MODULE_INTERNALS]
            slots += [
                _Slot(holder._buffers, key, holder._buffers[key]) for key in sorted(holder._non_persistent_buffers_set)
            ]
        return [(f"{path}.{slot.key}".lstrip("."), slot) for slot in slots]

    def _has_parts(self, value: Any) -> bool:
        if isinstance(value, (*_CONTAINERS, types.SimpleNamespace, Optimizer)):
            return True
        return hasattr(value, "__dict__") and self.is_own(type(value).__module__)


def _assigned_by_rltrain(kind: type) -> Iterator[str]:
    """The attributes that the methods of a class's shipped bases assign."""
    for base in kind.__mro__:
        for method in vars(base).values() if base.__module__.startswith("rltrain.") else ():
            if isinstance(method, types.FunctionType):
                yield from (each.argval for each in dis.get_instructions(method) if each.opname == "STORE_ATTR")


def _keeps_its_own_state(value: Any) -> bool:
    """rltrain's own objects do, unless they are copies of its networks or have options."""
    if isinstance(value, tuple | Schema | nn.Module | Optimizer):
        return False
    is_code = isinstance(value, types.FunctionType | types.MethodType)
    return str((value if is_code else type(value)).__module__).startswith("rltrain.")


def _identified(value: Any) -> Any:
    """A checksum tells functions apart only by what they hold."""
    return value, getattr(value, "__qualname__", None), getattr(getattr(value, "__code__", None), "co_code", None)
