"""Checksums of what an env and its wrappers hold in Python.

A counter that outlives a reset may change nothing until long after a resume. Comparing these shows it at once.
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
from collections.abc import Iterator
from enum import Enum
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.envs.adapters.returns import ReturnRecorder
from rltrain.envs.catalog import BUNDLED_PACKAGES
from rltrain.envs.wrappers.layers import layers
from rltrain.system.imports import is_users_module
from rltrain.trust.secrets import masked

# These only watch, or keep caches and handles that differ from one process to the next.
_WATCHERS = (
    ReturnRecorder,
    gym.wrappers.RecordEpisodeStatistics,
    gym.wrappers.RecordVideo,
    gym.wrappers.PassiveEnvChecker,
)
_NOT_STATE = (gym.Space, gym.envs.registration.EnvSpec, type, types.ModuleType)
_OPAQUE_PACKAGES = {"matplotlib", "mujoco", "pandas", "pybullet_utils", "pygame", *sys.stdlib_module_names}
_OPAQUE_PACKAGES -= {"types", "argparse"}
# The modules of the values by which Python holds something in C or in another process.
_HANDLE_MODULES = {"_cffi_backend", "ctypes", "socket", "subprocess"}
_UUID = "[0-9a-f]{8}-?[0-9a-f]{4}-?[14][0-9a-f]{3}-?[89ab][0-9a-f]{3}-?[0-9a-f]{12}"
# Bounds on the work for one attribute. A larger array is sampled evenly.
MAX_VALUES = 50_000
MAX_DEPTH = 16
MAX_ARRAY_SIZE = 2**20


def fingerprint(env: Any) -> dict[str, int]:
    """By each attribute's name, as in "Maze.level"."""
    stack = list(layers(env))
    found: dict[str, int] = {}
    for layer in stack:
        if type(layer).__module__.startswith(BUNDLED_PACKAGES) or isinstance(layer, _WATCHERS):
            continue
        for name, value in _state_of(layer):
            found[name] = checksum(value, stack, found.get(name, 0))  # a class may be in the stack twice
    return found


def checksum(value: Any, skipped: list[Any], start: int = 0) -> int:
    """Of all that it holds, apart from the `skipped` objects."""
    for piece in itertools.islice(_pieces(value, {id(each) for each in skipped}, 0), MAX_VALUES):
        start = zlib.crc32(piece, start)
    return start


def first_difference(saved: dict[str, int], now: dict[str, int]) -> str | None:
    return next((name for name in saved | now if saved.get(name) != now.get(name)), None)


def _state_of(layer: Any) -> Iterator[tuple[str, Any]]:
    for name, value in _attributes(layer).items():
        if not name.endswith("_space") and name not in ("_cached_spec", "step", "reset"):
            yield f"{type(layer).__name__}.{name}", value
    yield from class_state(type(layer))


def class_state(own_kind: type) -> Iterator[tuple[str, Any]]:
    """Where a user wrote the class: its attributes, and the globals that its methods name."""
    for kind in own_kind.__mro__:
        for name, value in vars(kind).items() if is_users_module(kind.__module__) else ():
            function = getattr(value, "__func__", value)
            if isinstance(function, types.FunctionType):
                yield from _globals_of(function, set())
            elif not name.startswith("__"):
                yield f"{kind.__name__}.{name}", value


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


def _attributes(value: Any) -> dict[str, Any]:
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__"]
    return {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})


def _pieces(value: Any, visited: set[int], depth: int) -> Iterator[bytes]:
    """Bytes that are equal for equal values, in any process."""
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        value = value.item()
    if isinstance(value, str) and not isinstance(value, Enum) and _made_up_names().search(value):
        value = _made_up_names().sub("", value)
    if isinstance(value, bool | int | float | str | bytes | Enum | None):
        yield masked(repr(value)).encode(errors="replace")
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield repr(value.shape).encode()
        yield value.flat[:: value.size // MAX_ARRAY_SIZE + 1].tobytes()
    elif id(value) not in visited and depth < MAX_DEPTH:
        if hasattr(value, "__dict__"):  # objects may refer to each other in circles
            visited.add(id(value))
        yield b"("
        for part in _contents(value):
            yield from _pieces(part, visited, depth + 1)
        yield b")"


@functools.cache
def _made_up_names() -> re.Pattern[str]:
    """Match the names that each process makes up anew: those of temporary files and folders, and UUIDs."""
    folder = tempfile.gettempdir()
    folders = "|".join(re.escape(each) for each in (os.path.realpath(folder), folder, "/tmp", "/dev/shm"))
    return re.compile(rf"{_UUID}|(?<![\w.])(?:{folders})/[^/\s]+")


def _contents(value: Any) -> Any:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple | deque | bytearray):
        return value
    if isinstance(value, np.ndarray):
        return value.flat
    if isinstance(value, set | frozenset):
        return sorted(b"".join(_pieces(part, set(), MAX_DEPTH - 2)) for part in value)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return [value.detach().cpu().double().numpy()]
    return _hidden_contents(value)


def _hidden_contents(value: Any) -> Any:
    """Of random generators, iterators, closures and other objects."""
    if isinstance(value, np.random.Generator):
        return [value.bit_generator.state]
    if isinstance(value, np.random.RandomState):
        return [value.get_state(legacy=False)]
    if isinstance(value, random.Random):
        return [] if isinstance(value, random.SystemRandom) else [np.array(value.getstate()[1])]
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Generator):
        return [value.get_state()]
    if isinstance(value, itertools.count):
        return [repr(value)]
    if isinstance(value, types.GeneratorType):
        return [dict(value.gi_frame.f_locals), value.gi_frame.f_lasti] if value.gi_frame else []
    if isinstance(value, types.FunctionType):
        return [value.__defaults__, *(cell.cell_contents for cell in value.__closure__ or () if _is_filled(cell))]
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    module = type(value).__module__
    if isinstance(value, _NOT_STATE) or module.partition(".")[0] in _OPAQUE_PACKAGES or "rendering" in module:
        return []
    attributes = _attributes(value)
    # A library's proxy of something in C holds addresses and serial numbers. Its real state shows in the replay.
    is_proxy = any(type(each).__module__ in _HANDLE_MODULES for each in attributes.values())
    return [] if is_proxy and module != "__main__" and not is_users_module(module) else attributes.items()


def _is_filled(cell: types.CellType) -> bool:
    return cell != types.CellType()
