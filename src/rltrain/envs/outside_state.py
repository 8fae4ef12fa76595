"""Finds what a user's code reaches outside its own object: globals, closures, class attributes and global generators.

Each process has its own copy of those, so they decide whether an env behaves the same in a worker.
"""

import dataclasses
import dis
import functools
import inspect
import logging
import os
import random
import sys
import types
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.envs.wrappers.layers import layers
from rltrain.state.checksums import checksum
from rltrain.system.imports import is_users_module

MAX_DEFINITIONS = 2000
_CODE = (types.FunctionType, types.MethodType, functools.partial, type, property, staticmethod, classmethod)
_CONSTANTS = (int, float, complex, str, bytes, type(None), range, frozenset, Enum, os.PathLike, np.generic, np.dtype)
_CONTAINERS = (list, dict, set, deque, bytearray)
_RECORDS = (tuple, np.ndarray, Namespace, types.SimpleNamespace)
_MUTATORS = {"add", "append", "appendleft", "clear", "discard", "extend", "fill", "insert", "pop", "popleft", "remove"}
_MUTATORS |= {"setdefault", "sort", "update"}
_ASSIGNMENTS = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_ATTR", "DELETE_SUBSCR")
_BOOKKEEPING = ("__", "_abc_", "_field", "metadata")  # how the names of such class attributes begin
_ENVIRONMENT = ("os.environ", "os.getenv")
_TORCH_DRAWS = ("rand", "normal", "multinomial", "bernoulli", "poisson")


class OutsideState:
    """Reads the code of these envs, callbacks or functions, and any of the user's code that it names.

    It cannot see everything, as when a variable is changed under another name. `checksums` shows that afterwards.
    """

    def __init__(self, owners: Iterable[Any]) -> None:
        self.readers: dict[str, Callable[[], Any]] = {}  # by each variable's name
        self.changed_attributes: set[str] = set()  # those that the code changes in place, on any object
        self.libraries: set[str] = set()  # what it uses of the settings that each process has for itself
        self.written: set[str] = set()
        self.generators: set[str] = set()  # the global random generators that it names
        self.code: set[tuple[str, bytes]] = set()  # each function's name and instructions
        self.held: list[Any] = []  # the owners' attributes
        self.attributes: list[tuple[str, Any]] = []  # the same, with their names
        for owner in owners:
            for layer in () if isinstance(owner, _CODE) else list(layers(owner)) or [owner]:
                self.held += [type(layer), *getattr(layer, "__dict__", {}).values()]
                self.attributes += getattr(layer, "__dict__", {}).items()
            self.held.append(owner)
        for value in self.held:
            self._note_generator(value)
        self.pending = deque(self.held)
        visited: dict[int, Any] = {}
        while self.pending and len(visited) < MAX_DEFINITIONS:
            value = self.pending.popleft()
            value = value if isinstance(value, _CODE) else type(value)
            if id(value) not in visited:
                visited[id(value)] = value
                self._visit(value)

    def _visit(self, value: Any) -> None:
        if isinstance(value, functools.partial):
            self.pending.append(value.func)
            for name, argument in (*enumerate(value.args), *value.keywords.items()):
                self._add(f"the argument {name}", _giving(argument))
        elif isinstance(value, property):
            self.pending.append(value.fget)
        elif not isinstance(value, type | types.FunctionType):
            self.pending += [value.__func__, getattr(value, "__self__", None)]
        elif isinstance(value, types.FunctionType):
            self.pending.append(getattr(value, "__wrapped__", None))
            is_generated = value.__code__.co_qualname.startswith("__create_fn__")  # by a dataclass
            if _is_users(value.__globals__.get("__name__", "builtins")) and not is_generated:
                self._visit_function(value)
        elif _is_users(value.__module__):
            self.pending += value.__bases__
            for name, member in vars(value).items():
                if isinstance(member, _CODE):
                    self.pending.append(member)
                elif not (name.startswith(_BOOKKEEPING) or issubclass(value, Enum) or hasattr(type(member), "__get__")):
                    self._add_attribute(value, name)

    def _add(self, name: str, read: Callable[[], Any]) -> None:
        value = read()
        self.pending.append(value)
        if callable(value) and (wrapped := inspect.getattr_static(value, "__wrapped__", None)):  # a cache, or a JIT
            self.pending.append(wrapped)
        elif not isinstance(value, (*_CODE, types.ModuleType, gym.Space)) and not _is_library_function(value):
            self.readers[name] = read

    def _add_attribute(self, holder: Any, name: str) -> None:
        self._add(f"{holder.__name__}.{name}", lambda: vars(holder).get(name))

    def _visit_function(self, function: types.FunctionType) -> None:
        module = function.__globals__["__name__"]
        self.code.add((f"{module}.{function.__qualname__}", function.__code__.co_code))
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        for number, default in enumerate([*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]):
            if not _is_empty(default):  # a default such as `options={}` is no log
                self._add(f"default {number + 1} of {function.__name__}", _giving(default))
        for first, *rest in _expressions(function.__code__):
            if first.opname == "LOAD_ATTR" and any(map(_changes_in_place, rest)):
                self.changed_attributes.add(first.argval)
            if first.opname.endswith("_GLOBAL"):
                name = f"{module}.{first.argval}"
                read: Callable[[], Any] = functools.partial(function.__globals__.get, first.argval)
            elif first.opname.endswith("_DEREF") and first.argval in cells:
                name = first.argval
                read = functools.partial(_contents, cells[name])
            else:
                continue
            self._add(name, read)
            if first.opname.startswith("STORE"):
                self.written.add(name)
            self._follow(name, read(), rest)

    def _follow(self, name: str, value: Any, instructions: list[dis.Instruction]) -> None:
        """Follow an expression that begins with this variable, through any modules and classes."""
        for instruction in instructions:
            is_attribute = instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
            if is_attribute and isinstance(value, types.ModuleType | type):
                name = f"{value.__name__}.{instruction.argval}"
                if _is_users(value.__module__ if isinstance(value, type) else value.__name__):
                    self._add_attribute(value, instruction.argval)
                elif value.__name__ == "torch" and instruction.argval.startswith(_TORCH_DRAWS):
                    self.generators.add("torch")
                elif name in _ENVIRONMENT or value is logging:
                    self.libraries.add("logging" if value is logging else "os.environ")
                value = np.random if name == "numpy.random" else vars(value).get(instruction.argval)
            elif is_attribute and instruction.argval in _MUTATORS and name in self.readers:
                self.written.add(name)
            if instruction.opname in _ASSIGNMENTS:
                self.written.add(name)
        self._note_generator(value)

    def _note_generator(self, value: Any) -> None:
        """Note a global generator that `value` is a method of, or whose module it is."""
        owner = getattr(value, "__self__", None) if callable(value) else None
        for generator, module in (("python", random), ("numpy", np.random)):
            if value is module or (owner is not None and owner is getattr(module.random, "__self__", None)):
                self.generators.add(generator)

    def checksums(self) -> dict[str, int]:
        return {name: checksum(read()) for name, read in self.readers.items()}

    def changed_since(self, checksums: dict[str, int]) -> str | None:
        """Return the name of a variable that no longer has its checksum, or None."""
        return next((name for name, now in self.checksums().items() if now != checksums[name]), None)

    def tie(self, callbacks: Sequence[Any]) -> str | None:
        """Return how this code may depend on being in the same process as the script and `callbacks`, or None."""
        if self.written:
            return f"changes {min(self.written)}"
        if "logging" in self.libraries and logging.getLogger().handlers:
            return "logs to this process's handlers"
        if "os.environ" in self.libraries and callbacks:
            return "reads environment variables, which a callback may set"
        changed = {id(value) for name, value in self.attributes if name in self.changed_attributes}
        others = OutsideState(callbacks)
        reached = {id(value) for value in (*others.held, *(read() for read in others.readers.values()))}
        for name, read in self.readers.items():
            value = read()
            if name in others.written or (id(value) in reached and not _is_constant(value)):
                return f"shares {name} with a callback"
            if id(value) in changed and not _is_constant(value):
                return f"changes {name}"
            if _is_empty(value):
                return f"may fill {name}"
            if not _is_data(value):
                return f"uses the object {name}"
        return None


def _is_users(module: str) -> bool:
    """A module that is not imported is the user's too: its code has come to a worker by pickle."""
    return module == "__main__" or module not in sys.modules or is_users_module(module)


def _is_library_function(value: Any) -> bool:
    """Recognise a function that is written in C, or a type annotation, but no method of the user's list or file."""
    if not (callable(value) and type(value).__module__.startswith(("builtins", "numpy", "_cython", "typing", "types"))):
        return False
    owner = getattr(value, "__self__", None)
    return isinstance(owner, types.ModuleType | type | random.Random | np.random.RandomState | None)


def _changes_in_place(instruction: dis.Instruction) -> bool:
    is_method = instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
    return instruction.opname in _ASSIGNMENTS or (is_method and instruction.argval in _MUTATORS)


def _is_constant(value: Any) -> bool:
    return isinstance(value, _CONSTANTS) or (isinstance(value, tuple) and all(map(_is_constant, value)))


def _is_data(value: Any) -> bool:
    is_record = dataclasses.is_dataclass(type(value)) or type(value).__module__.startswith("pandas")
    return is_record or isinstance(value, (*_CONSTANTS, *_CONTAINERS, *_RECORDS))


def _is_empty(value: Any) -> bool:
    return isinstance(value, _CONTAINERS) and not value


def _giving(value: Any) -> Callable[[], Any]:
    return lambda: value


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it is still empty
        return None


def _expressions(code: types.CodeType) -> Iterator[list[dis.Instruction]]:
    """Yield each use of a global, a closure or an attribute, and the instructions that begin at the same place."""
    by_place = defaultdict(list)
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, types.CodeType):
            yield from _expressions(instruction.argval)
        elif (place := instruction.positions) is not None:
            by_place[place.lineno, place.col_offset].append(instruction)
    for instructions in by_place.values():
        for index, instruction in enumerate(instructions):
            if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_DEREF", "STORE_DEREF", "LOAD_ATTR"):
                yield instructions[index:]
