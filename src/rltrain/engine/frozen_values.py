"""Watches the Python values that a graph was traced with, which it would go on using whatever became of them."""

import copy
import dis
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from rltrain.system.global_random import get_states, same_state, set_states

# Bounds on the work of each look.
MAX_DEPTH = 3
MAX_ITEMS = 64
MAX_ARRAY_SIZE = 4096

_MISSING = object()
_CONTAINERS = (list, dict, set, deque)
_GENERATORS = {"python": "the state of `random`", "numpy": "the state of `numpy.random`"}


class _Entry(NamedTuple):
    label: str
    owner: Any
    holder: Any  # the mapping that has it: an object's attributes, a module's buffers, a file's globals
    name: str
    value: Any
    contents: Any  # a shallow copy, if it is a container
    stamp: Any


class FrozenValues:
    """`is_watched` says, by a module's name, whether the values that its functions name are to be watched."""

    def __init__(self, is_watched: Callable[[str], bool]) -> None:
        self.is_watched = is_watched
        self.entries: dict[tuple[int, str], _Entry] = {}
        self.used_generator: str | None = None

    @contextmanager
    def tracing(self) -> Iterator[None]:
        self.generators = get_states(list(_GENERATORS))
        profiler = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(profiler)
            for name, state in get_states(list(_GENERATORS)).items():
                if not same_state(name, state, self.generators[name]):
                    self.used_generator = _GENERATORS[name]

    def first_change(self) -> str | None:
        """The name of a value that is not what it was."""
        for entry in self.entries.values():
            if _stamp(entry.holder.get(entry.name, _MISSING)) != entry.stamp:
                return entry.label
        return self.used_generator

    def undo(self) -> None:
        """Take back what a trace did to them, since eager code will do it again."""
        set_states(self.generators)
        for _, owner, holder, name, value, contents, stamp in self.entries.values():
            if _stamp(holder.get(name, _MISSING)) == stamp:
                continue
            if value is _MISSING:
                del holder[name]
            elif isinstance(owner, type):
                setattr(owner, name, value)
            else:
                holder[name] = value
            if isinstance(value, np.ndarray) and contents is not None:
                value[...] = contents
            elif isinstance(value, _CONTAINERS):
                value.clear()
                (value.update if isinstance(value, dict | set) else value.extend)(contents)

    def _on_event(self, frame: FrameType, event: str, _: Any) -> None:
        module = frame.f_globals.get("__name__") or ""
        if event != "call" or not self.is_watched(module):
            return
        names = set(frame.f_code.co_names) - {"training"}  # a mode that a loss sets, it also sets back
        assigned = {each.argval for each in dis.get_instructions(frame.f_code) if each.opname == "STORE_ATTR"} & names
        for name in names & frame.f_globals.keys():
            self._watch(f"{module}.{name}", None, frame.f_globals, name)
            self._follow(frame.f_globals[name], names, set(), MAX_DEPTH)
        for name, value in frame.f_locals.items():
            self._follow(value, names, assigned if name == "self" else set(), MAX_DEPTH)

    def _follow(self, owner: Any, names: set[str], assigned: set[str], depth: int) -> None:
        """Watch those of an object's attributes that a function names, and theirs in turn."""
        if not depth or isinstance(owner, Tensor) or not hasattr(owner, "__dict__"):
            return
        if isinstance(owner, ModuleType) and not self.is_watched(owner.__name__):
            return
        label = owner.__name__ if isinstance(owner, type | ModuleType) else type(owner).__name__
        for name in assigned:
            self._watch(f"{label}.{name}", owner, vars(owner), name)
        for holder_owner, holder in self._holders(owner):
            for name in names & holder.keys():
                if not hasattr(type(holder[name]), "__get__"):  # no method or property
                    self._watch(f"{label}.{name}", holder_owner, holder, name)
                    self._follow(holder[name], names, set(), depth - 1)

    def _holders(self, owner: Any) -> Iterator[tuple[Any, Mapping[str, Any]]]:
        if not isinstance(owner, type):
            yield owner, vars(owner)
        if isinstance(owner, nn.Module):
            yield from ((owner, holder) for holder in (owner._buffers, owner._parameters, owner._modules))
        for kind in (owner if isinstance(owner, type) else type(owner)).__mro__:
            if self.is_watched(kind.__module__):
                yield kind, vars(kind)

    def _watch(self, label: str, owner: Any, holder: Any, name: str) -> None:
        key = id(owner if isinstance(owner, type) else holder), name
        if key not in self.entries:
            value = holder.get(name, _MISSING)
            contents = copy.copy(value) if isinstance(value, _CONTAINERS) or _is_small_array(value) else None
            self.entries[key] = _Entry(label, owner, holder, name, value, contents, _stamp(value))


def _is_small_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.size <= MAX_ARRAY_SIZE


def _stamp(value: Any, depth: int = MAX_DEPTH) -> Any:
    """Equal for values that give the same graph. A tensor counts by its identity, since a graph reads it afresh."""
    if isinstance(value, int | float | str | np.generic):
        return repr(value)
    if isinstance(value, (*_CONTAINERS, tuple)) and depth:
        items = value.values() if isinstance(value, dict) else value
        return len(value), [_stamp(each, depth - 1) for each in islice(items, MAX_ITEMS)]
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    return value.tobytes() if _is_small_array(value) else id(value)
