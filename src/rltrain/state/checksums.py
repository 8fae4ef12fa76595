"""Checksums of what any Python object holds, which are equal for equal values in any process. It imports no torch.

Checkpoints store these, so the bytes that a value contributes must stay as they are.
"""

import functools
import itertools
import os
import random
import re
import sys
import tempfile
import types
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.state.walk import Parts, walk
from rltrain.system.imports import is_users_module
from rltrain.trust.secrets import masked

_NOT_STATE = (gym.Space, gym.envs.registration.EnvSpec, type, types.ModuleType)
_OPAQUE_PACKAGES = {"matplotlib", "mujoco", "pandas", "pybullet_utils", "pygame", *sys.stdlib_module_names}
_OPAQUE_PACKAGES -= {"types", "argparse"}
# Values from these modules are handles to something in C or in another process.
_HANDLE_MODULES = {"_cffi_backend", "ctypes", "socket", "subprocess"}
_UUID = "[0-9a-f]{8}-?[0-9a-f]{4}-?[14][0-9a-f]{3}-?[89ab][0-9a-f]{3}-?[0-9a-f]{12}"
_BRACKET = object()  # the label of the bytes that begin and end an object's contents
# These bound the work for one checksum. A larger array is sampled evenly.
MAX_VALUES = 50_000
MAX_DEPTH = 16
MAX_ARRAY_SIZE = 2**20


def checksum(value: Any, skipped: Iterable[Any] = (), start: int = 0) -> int:
    """Return the CRC of everything that `value` holds, apart from the `skipped` objects."""
    for piece in itertools.islice(_as_bytes(value, skipped, MAX_DEPTH), MAX_VALUES):
        start = zlib.crc32(piece, start)
    return start


def attributes_of(value: Any) -> dict[str, Any]:
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__"]
    return {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})


def class_state(cls: type) -> Iterator[tuple[str, Any]]:
    """Yield the class attributes of the user's classes among its ancestors, and the globals that their methods use."""
    for base in filter(lambda base: is_users_module(base.__module__), cls.__mro__):
        for name, value in vars(base).items():
            function = getattr(value, "__func__", value)
            if isinstance(function, types.FunctionType):
                yield from _globals_of(function, set())
            elif not name.startswith("__"):
                yield f"{base.__name__}.{name}", value


def _globals_of(function: types.FunctionType, visited: set[int]) -> Iterator[tuple[str, Any]]:
    visited.add(id(function))
    for name in names_in(function.__code__):
        value = function.__globals__.get(name)
        if not isinstance(value, types.FunctionType):
            if value is not None and not isinstance(value, _NOT_STATE):
                yield f"{function.__module__}.{name}", value
        elif id(value) not in visited and is_users_module(value.__module__):
            yield from _globals_of(value, visited)


def names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)


def _as_bytes(root: Any, skipped: Iterable[Any], max_depth: int) -> Iterator[bytes]:
    for label, value in walk([(None, root)], _bracketed_contents, max_depth, skipped, repeat_containers=True):
        if label is _BRACKET:
            yield value
        elif isinstance(value, np.ndarray) and _is_leaf(value):
            yield repr(value.shape).encode()
            yield value.flat[:: value.size // MAX_ARRAY_SIZE + 1].tobytes()
        elif _is_leaf(value):
            if isinstance(value, np.number | np.bool_):
                value = value.item()
            if isinstance(value, str) and not isinstance(value, Enum) and _temporary_names().search(value):
                value = _temporary_names().sub("", value)
            yield masked(repr(value)).encode(errors="replace")


def _is_leaf(value: Any) -> bool:
    if value is None or isinstance(value, (bool, int, float, str, bytes, Enum)):
        return True
    if isinstance(value, np.generic):
        return value.dtype.kind in "biuf" and value.itemsize <= 8
    return isinstance(value, np.ndarray) and not value.dtype.hasobject


@functools.cache
def _temporary_names() -> re.Pattern[str]:
    """Match the names that differ in every process: those of temporary files and folders, and UUIDs."""
    temporary = tempfile.gettempdir()
    folders = "|".join(map(re.escape, (os.path.realpath(temporary), temporary, "/tmp", "/dev/shm")))
    return re.compile(rf"{_UUID}|(?<![\w.])(?:{folders})/[^/\s]+")


def _bracketed_contents(_: Any, value: Any) -> Parts | None:
    if _is_leaf(value):
        return None
    return itertools.chain([(_BRACKET, b"(")], enumerate(_contents(value)), [(_BRACKET, b")")])


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple | deque | bytearray):
        return value
    if isinstance(value, np.ndarray):
        return value.flat
    if isinstance(value, set | frozenset):
        return sorted(b"".join(_as_bytes(member, (), max_depth=2)) for member in value)
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return [value.detach().cpu().double().numpy()]
    if torch and isinstance(value, torch.Generator):
        return [value.get_state()]
    if isinstance(value, np.random.Generator):
        return [value.bit_generator.state]
    if isinstance(value, np.random.RandomState):
        return [value.get_state(legacy=False)]
    if isinstance(value, random.Random):
        return [] if isinstance(value, random.SystemRandom) else [np.array(value.getstate()[1])]
    return _contents_of_object(value)


def _contents_of_object(value: Any) -> Iterable[Any]:
    if isinstance(value, itertools.count):
        return [repr(value)]
    if isinstance(value, types.GeneratorType):
        return [dict(value.gi_frame.f_locals), value.gi_frame.f_lasti] if value.gi_frame else []
    if isinstance(value, types.FunctionType):
        filled_cells = [cell for cell in value.__closure__ or () if cell != types.CellType()]
        return [value.__defaults__, *(cell.cell_contents for cell in filled_cells)]
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    module = type(value).__module__
    if isinstance(value, _NOT_STATE) or module.partition(".")[0] in _OPAQUE_PACKAGES or "rendering" in module:
        return []
    attributes = attributes_of(value)
    # A library's proxy of a C object holds addresses and serial numbers. Replaying the env checks its real state.
    is_proxy = any(type(attribute).__module__ in _HANDLE_MODULES for attribute in attributes.values())
    return [] if is_proxy and module != "__main__" and not is_users_module(module) else attributes.items()
