"""Calls an env's `compute_reward` and `compute_terminated` on a batch of steps, in whichever form they accept."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from rltrain.errors import InputError
from rltrain.spaces.observations import Arrays
from rltrain.system.tracebacks import describe_error

ACHIEVED_KEY = "achieved_goal"
DESIRED_KEY = "desired_goal"
# An info entry with more numbers than this, such as an image, is not kept.
MAX_ENTRY_SIZE = 64
TYPES = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float32}


class Entry(NamedTuple):
    """Describes an info entry that is stored as a column of floats. The column's name is this description, as JSON."""

    path: tuple[str, ...]
    kind: str  # the kind of its NumPy dtype, such as "f"
    shape: tuple[int, ...]


@lru_cache(maxsize=1024)
def entry_name(path: tuple[str, ...], kind: str, shape: tuple[int, ...]) -> str:
    return json.dumps([path, kind, shape])


@lru_cache(maxsize=1024)
def parse_entry(name: str) -> Entry:
    path, kind, shape = json.loads(name)
    return Entry(tuple(path), kind, tuple(shape))


def has_goals(observation: Any) -> bool:
    return isinstance(observation, dict) and ACHIEVED_KEY in observation and DESIRED_KEY in observation


def info_leaves(info: Mapping[Any, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each value of a nested info with the keys that lead to it."""
    for key, value in info.items():
        if isinstance(key, str) and isinstance(value, Mapping):
            yield from info_leaves(value, (*path, key))
        elif isinstance(key, str):
            yield (*path, key), value


def info_columns(info: Mapping[Any, Any]) -> Arrays:
    """Return float32 copies of the numbers and small arrays in one env's info, by column name."""
    columns = {}
    for path, value in info_leaves(info):
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError):  # a ragged list, or a tensor on a device
            continue
        if array.dtype.kind in TYPES and 0 < array.size <= MAX_ENTRY_SIZE:
            columns[entry_name(path, array.dtype.kind, array.shape)] = array.astype(np.float32)
    return columns


def _set_nested(info: dict[str, Any], path: tuple[str, ...], value: Any) -> None:
    for key in path[:-1]:
        info = info.setdefault(key, {})
    info[path[-1]] = value


class GoalMethods:
    """`find` lists the env's methods of a name, outermost first. `convert` turns an array into the env's array type.

    Goals are passed in as flat rows, and are given the shape and dtype that they have in the observation `space`.
    """

    def __init__(
        self, find: Callable[[str], list[Any]], space: Any, convert: Callable[[np.ndarray], Any] = np.asarray
    ) -> None:
        self.space = space
        self.methods = {name: next(iter(find(name)), None) for name in ("compute_reward", "compute_terminated")}
        self.convert = convert

    def has_compute_reward(self) -> bool:
        return self.methods["compute_reward"] is not None

    def compute(
        self, name: str, achieved: np.ndarray, desired: np.ndarray, columns: Arrays, may_loop: bool = True
    ) -> np.ndarray | None:
        """Return the method's value for each step, or None if the env does not implement it.

        It tries the infos as a dict of batches, then as an array of dicts, and finally with one call for each step. If
        `may_loop` is false, a method that needs one call for each step counts as not implemented.
        """
        if (method := self.methods[name]) is None:
            return None
        problem = "did not give one finite number for each step"
        for call in (self._with_dict, self._with_array, self._one_by_one)[: 3 if may_loop else 2]:
            try:
                values = to_numpy(call(method, achieved, desired, columns))
            except NotImplementedError:
                return None
            except Exception as error:
                problem = f"raised{describe_error(error)}" if call == self._one_by_one else problem
                continue
            if values.shape in ((len(achieved),), (len(achieved), 1)) and np.isfinite(values).all():
                return values.ravel()
        if not may_loop:
            return None
        raise InputError(
            f"{name} {problem}\nalgo.her calls it with goals, and with the info entries that are numbers or arrays of "
            f"up to {MAX_ENTRY_SIZE} numbers. Make it work with those."
        )

    def _goals(self, achieved: np.ndarray, desired: np.ndarray) -> tuple[Any, Any]:
        space = self.space[DESIRED_KEY]
        first, second = (goals.reshape(-1, *space.shape).astype(space.dtype) for goals in (achieved, desired))
        return self.convert(first), self.convert(second)

    def _with_dict(self, method: Any, achieved: np.ndarray, desired: np.ndarray, columns: Arrays) -> Any:
        """Call the method with a dict of batches. An entry is NaN for the steps that lack it."""
        merged: dict[tuple[str, ...], np.ndarray] = {}
        for name, column in columns.items():
            path, kind, _ = parse_entry(name)
            is_absent = np.isnan(column)
            if not is_absent.any():
                merged[path] = column.astype(TYPES[kind])
            elif not is_absent.all():
                other = merged.get(path, column)
                merged[path] = np.where(is_absent, other, column) if other.shape == column.shape else column
        info: dict[str, Any] = {}
        for path, column in merged.items():
            _set_nested(info, path, self.convert(column))
        return method(*self._goals(achieved, desired), info)

    def _with_array(self, method: Any, achieved: np.ndarray, desired: np.ndarray, columns: Arrays) -> Any:
        return method(*self._goals(achieved, desired), np.array(self._infos(columns, len(achieved)), object))

    def _one_by_one(self, method: Any, achieved: np.ndarray, desired: np.ndarray, columns: Arrays) -> Any:
        steps = zip(*self._goals(achieved, desired), self._infos(columns, len(achieved)))
        return [to_numpy(method(*step)) for step in steps]

    def _infos(self, columns: Arrays, count: int) -> list[dict[str, Any]]:
        infos: list[dict[str, Any]] = [{} for _ in range(count)]
        for name, column in columns.items():
            path, kind, _ = parse_entry(name)
            rows = np.flatnonzero(~np.isnan(column).reshape(count, -1).all(1))
            for row, value in zip(rows.tolist(), self.convert(column[rows].astype(TYPES[kind]))):
                _set_nested(infos[row], path, value)
        return infos


def to_numpy(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values, np.float64)
