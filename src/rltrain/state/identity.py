"""Tells versions of a user's code apart: modules by their source, and what a script or notebook defines by bytecode."""

import ast
import dis
import functools
import os
import random
import sys
import types
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date, timedelta
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.state.checksums import checksum
from rltrain.state.walk import Parts, walk
from rltrain.system.imports import is_users_module
from rltrain.trust.module_origin import imported_names

# It maps the name of each part to its value if that is a number, and otherwise to a short checksum.
Identity = dict[str, str | float]

MAX_DEPTH = 16
MAX_OBJECTS = 1000
MAX_KEYS = 32  # a larger dict counts as one value
_LAYOUT_OPCODES = ("NOP", "EXTENDED_ARG")  # these depend on where the source breaks its lines
_CODE = (types.FunctionType, types.MethodType, functools.partial, type)
_IGNORED = (types.ModuleType, np.random.Generator, np.random.RandomState, random.Random)


def short_checksum(value: int) -> str:
    return f"{value:08x}"[:6]


def module_checksums(modules: Iterable[str]) -> dict[str, int]:
    """Return a checksum for each of these modules that is the user's, and for the user's modules that they import."""
    pending = list(modules)
    checksums: dict[str, int] = {}
    while pending:
        name = pending.pop()
        if name not in checksums and is_users_module(name):
            module = sys.modules[name]
            with suppress(OSError, SyntaxError, ValueError, ImportError):
                checksums[name], imported = _parse(Path(str(module.__file__)).read_bytes(), name, module.__package__)
                pending += imported
    return checksums


@functools.lru_cache(256)
def _parse(source: bytes, name: str, package: str | None) -> tuple[int, list[str]]:
    """Return the checksum of a module's syntax tree, which ignores comments and layout, and what it imports."""
    tree = ast.parse(source)
    imported = list(imported_names(tree, package))
    if name == "__main__":  # the rest of a script is its call of train, which the user edits to train for longer
        tree.body = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    return zlib.crc32(ast.unparse(tree).encode()), imported


def identity_of(source: Any, name: str) -> Identity:
    """Describe a function, a class or a built env: its code, under `name`, and each value that it holds or reads."""
    code: list[int | str] = []
    entered: list[str] = []

    def parts_of(label: str, value: Any) -> Parts | None:
        if (parts := _parts_of(label, value, code)) is None:
            return None
        entered.append(label)
        return parts if len(entered) <= MAX_OBJECTS else ()

    values: Identity = {}
    counts = Counter[str]()
    # The values nearest to `source` come first, and so get the names without a number.
    for label, value in walk([("", source)], parts_of, MAX_DEPTH, breadth_first=True):
        if _parts_of(label, value, code) is None:  # otherwise it is an object that lies too deep
            counts[label] += 1
            key = f"{name}.{label}" if counts[label] == 1 else f"{name}.{label}.{counts[label]}"
            value = _comparable(value)
            values[key] = value if isinstance(value, int | float) else short_checksum(checksum(value))
    return {name: short_checksum(checksum(code))} | values


def _comparable(value: Any) -> Any:
    """Convert the values that a checksum would not look into."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, os.PathLike | date | timedelta | range):
        return str(value)
    if type(value) in (list, tuple):
        return [_comparable(part) for part in value]
    return value.to_numpy() if type(value).__module__.startswith("pandas") and hasattr(value, "to_numpy") else value


def _parts_of(name: str, value: Any, code: list[int | str]) -> Parts | None:
    """Return None for a plain value. Iterating over the parts appends any code among them to `code`."""
    if isinstance(value, _IGNORED):
        return []
    if isinstance(value, dict) and len(value) <= MAX_KEYS and all(isinstance(key, str) for key in value):
        return [(f"{name}.{key}", part) for key, part in value.items()]
    if isinstance(value, list | tuple) and any(isinstance(part, _CODE) for part in value):
        return [(name, part) for part in value]
    if isinstance(value, _CODE):
        return _parts_of_code(value, code)
    is_env = callable(getattr(type(value), "step", None))
    if (is_env or _is_users(type(value))) and hasattr(value, "__dict__") and not isinstance(value, Enum):
        return [("", type(value)), *_options_of(value)]
    return None


def _parts_of_code(value: Any, code: list[int | str]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, functools.partial):
        yield "", value.func
        yield from (("argument", argument) for argument in value.args)
        yield from value.keywords.items()
    elif isinstance(value, types.MethodType):
        yield from (("", value.__func__), ("", value.__self__))
    elif not _is_users(value):
        code.append(f"{value.__module__}:{value.__qualname__}")
    elif isinstance(value, types.FunctionType):
        # The targets of jumps are left out, since a line break can move them.
        steps = [(op.opname, None if op.opcode in dis.hasjrel else op.argval) for op in _instructions(value.__code__)]
        code.append(checksum(steps))
        yield from _values_read_by(value)
    else:
        yield from (("", base) for base in value.__bases__)
        state = _assigned_by(vars(value).values())
        for name, member in vars(value).items():
            function = getattr(member, "__func__", getattr(member, "fget", member))
            if isinstance(function, types.FunctionType) or not (name.startswith("_") or name in state):
                yield name, function


def _is_users(definition: Any) -> bool:
    module = getattr(definition, "__module__", None) or ""
    return module == "__main__" or is_users_module(module)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Yield a function's instructions, and those of the functions that it defines."""
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, types.CodeType):
            yield from _instructions(instruction.argval)
        elif instruction.opname not in _LAYOUT_OPCODES:
            yield instruction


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


def _options_of(instance: Any) -> Iterator[tuple[str, Any]]:
    """Yield its attributes, except those that its methods assign after `__init__`, which are an episode's state."""
    members = [member for base in type(instance).__mro__ for name, member in vars(base).items() if name != "__init__"]
    state = _assigned_by(members) - {"env"}  # a wrapper's env always counts
    for name, value in vars(instance).items():
        if name not in state and not name.startswith(("_cached", "_saved")):
            yield name.lstrip("_"), value


def _assigned_by(members: Iterable[Any]) -> set[str]:
    """Return the attributes that the functions among these members of a class assign."""
    functions = [member for member in members if isinstance(member, types.FunctionType)]
    return {name for function in functions for name in _names(function.__code__, "STORE_ATTR")}


def _names(code: types.CodeType, opname: str) -> set[str]:
    return {instruction.argval for instruction in _instructions(code) if instruction.opname == opname}
