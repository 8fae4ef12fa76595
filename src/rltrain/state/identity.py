"""Tells apart the things that a script or a notebook defines, which have no importable name and may have no file."""

import dis
import functools
import os
import random
import types
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date, timedelta
from enum import Enum
from typing import Any

import numpy as np

from rltrain.envs.restore.fingerprint import checksum
from rltrain.envs.wrappers.layers import layers
from rltrain.system.imports import is_users_module

# By the name of each part: a number as itself, and anything else as a checksum in text.
Identity = dict[str, str | float]

MAX_DEPTH = 8
MAX_OBJECTS = 1000
MAX_KEYS = 32  # a larger dict is one value
# These depend on how the source is laid out.
_LAYOUT = ("NOP", "EXTENDED_ARG")
_CODE = (types.FunctionType, types.MethodType, functools.partial, type)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def as_text(value: int) -> str:
    return f"{value:08x}"[:6]


def identity_of(source: Any, name: str) -> Identity:
    """Describe a function, a class or a built env: its code, under `name`, and each value that it holds or reads."""
    walk = _Walk(source)
    identity: Identity = {name: as_text(checksum(walk.code, []))}
    for part, values in walk.values.items():
        for number, value in enumerate(values):
            key = f"{name}.{part}" + (f".{number + 1}" if number else "")
            identity[key] = value if isinstance(value, int | float) else as_text(checksum(value, []))
    return identity


def _comparable(value: Any) -> Any:
    """Convert what a checksum would not look into."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, os.PathLike | date | timedelta | range):
        return str(value)
    if type(value) in (list, tuple):
        return [_comparable(part) for part in value]
    return value.to_numpy() if type(value).__module__.startswith("pandas") and hasattr(value, "to_numpy") else value


class _Walk:
    """It goes breadth first, so that the values nearest to `source` get the plainest names."""

    def __init__(self, source: Any) -> None:
        self.code: list[int | str] = []
        self.values: dict[str, list[Any]] = {}
        visited: dict[int, Any] = {}  # it holds each object, so that no id is used again
        pending = deque([("", source, 0)])
        while pending:
            name, value, depth = pending.popleft()
            if (parts := self._parts_or_none(name, value)) is None:
                self.values.setdefault(name, []).append(_comparable(value))
            elif id(value) not in visited and depth < MAX_DEPTH and len(visited) < MAX_OBJECTS:
                visited[id(value)] = value
                pending += [(part_name, part, depth + 1) for part_name, part in parts]

    def _parts_or_none(self, name: str, value: Any) -> Iterable[tuple[str, Any]] | None:
        """Return None for a plain value."""
        if isinstance(value, (types.ModuleType, *_GENERATORS)):
            return []
        if isinstance(value, dict) and len(value) <= MAX_KEYS and all(isinstance(key, str) for key in value):
            return [(f"{name}.{key}", part) for key, part in value.items()]
        if isinstance(value, list | tuple) and any(isinstance(part, _CODE) for part in value):
            return [(name, part) for part in value]
        is_object = callable(getattr(type(value), "step", None)) or _is_users(type(value))
        return self._parts(value) if isinstance(value, _CODE) or (is_object and _has_attributes(value)) else None

    def _parts(self, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, functools.partial):
            yield "", value.func
            yield from (("argument", argument) for argument in value.args)
            yield from value.keywords.items()
        elif isinstance(value, types.MethodType):
            yield from (("", value.__func__), ("", value.__self__))
        elif isinstance(value, types.FunctionType | type) and not _is_users(value):
            self.code.append(f"{value.__module__}:{value.__qualname__}")
        elif isinstance(value, types.FunctionType):
            self.code.append(checksum(list(_instructions(value.__code__)), []))
            yield from _values_read_by(value)
        elif isinstance(value, type):
            yield from (("", base) for base in value.__bases__)
            state = _assigned_by(vars(value).values())
            for name, member in vars(value).items():
                function = getattr(member, "__func__", getattr(member, "fget", member))
                if isinstance(function, types.FunctionType) or not (name.startswith("_") or name in state):
                    yield name, function
        else:
            for layer in list(layers(value)) or [value]:
                yield "", type(layer)
                yield from _options_of(layer)


def _has_attributes(value: Any) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, Enum)


def _is_users(definition: Any) -> bool:
    module = getattr(definition, "__module__", None) or ""
    return module == "__main__" or is_users_module(module)


def _nested(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Yield its instructions, and those of the functions that it defines."""
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, types.CodeType):
            yield from _nested(instruction.argval)
        elif instruction.opname not in _LAYOUT:
            yield instruction


def _instructions(code: types.CodeType) -> Iterator[tuple[str, Any]]:
    """Leave out where each jump goes, since a line break can move that."""
    for instruction in _nested(code):
        yield instruction.opname, None if instruction.opcode in dis.hasjrel else instruction.argval


def _values_read_by(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield its default arguments, its closure, and the globals that it reads and never assigns."""
    code = function.__code__
    yield from zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()))
    yield from (function.__kwdefaults__ or {}).items()
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # a cell may still be empty
            yield name, cell.cell_contents
    for name in sorted(_names(code, "LOAD_GLOBAL") - _names(code, "STORE_GLOBAL")):
        if name in function.__globals__:
            yield name, function.__globals__[name]


def _options_of(holder: Any) -> Iterator[tuple[str, Any]]:
    """Yield its attributes, except those that its methods assign after `__init__`, which are an episode's state."""
    methods = [each for kind in type(holder).__mro__ for name, each in vars(kind).items() if name != "__init__"]
    state = _assigned_by(methods)
    for name, value in getattr(holder, "__dict__", {}).items():
        if name not in state and not name.startswith(("_cached", "_saved")):
            yield name.lstrip("_"), value


def _assigned_by(members: Iterable[Any]) -> set[str]:
    """Return the attributes that the functions among these members of a class assign."""
    functions = [each for each in members if isinstance(each, types.FunctionType)]
    return {name for function in functions for name in _names(function.__code__, "STORE_ATTR")}


def _names(code: types.CodeType, operation: str) -> set[str]:
    return {instruction.argval for instruction in _nested(code) if instruction.opname == operation}
