"""Brings saved state under new settings, by comparing what a constructor builds from the old ones and the new."""

from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from rltrain.config.keys import ABSENT
from rltrain.runs.migrations.upgrade import FORMAT_VERSION
from rltrain.state.attribute_values import digest_of, leaves
from rltrain.state.encoding import decode, encode
from rltrain.system.global_random import global_randomness

Path = tuple[Any, ...]


class LearnedError(Exception):
    """The new settings give another first value to an array that training has changed since."""

    def __init__(self, path: Path) -> None:
        self.path = path


class StateMerge:
    """`build_old` and `build_new` each construct the same thing, and return its state as a checkpoint would hold it.

    What both build alike does not depend on the settings, so it keeps its saved value. The rest takes the new value.
    That also holds for a single number that training has moved, such as an adaptive rate: it starts again from there.
    """

    def __init__(self, build_old: Callable[[], Any], build_new: Callable[[], Any]) -> None:
        self.old = _built(build_old)
        self.new = _built(build_new)
        self.old_again = cache(lambda: _built(build_old))
        self.restarted: list[tuple[Path, Any, Any]] = []  # each such number's path, saved value and new value

    def finish_building(self) -> None:
        """Construct now whatever a later call may need."""
        if not _same(self.old, self.new):
            self.old_again()

    def __call__(self, saved: Any, *path: Any) -> Any:
        """Return what to load in place of `saved`, which stands at this path within the state."""
        old, new = (_at(state, path) for state in (self.old, self.new))
        if _same(old, new):
            return saved
        if all(isinstance(each, dict) for each in (old, new, saved)):
            parts = {key: self(saved.get(key, ABSENT), *path, key) for key in saved | new}
            return {key: part for key, part in parts.items() if part is not ABSENT}
        if all(type(each) is type(saved) in (list, tuple) and len(each) == len(saved) for each in (old, new)):
            return type(saved)(self(part, *path, index) for index, part in enumerate(saved))
        if not _same(old, _at(self.old_again(), path)):  # it differs at every construction, as a time does
            return saved
        if all(isinstance(each, deque) for each in (old, new, saved)) and _same(list(old), list(new)):
            return deque(saved, new.maxlen)
        if _same(old, saved) or _same(new, saved):
            return new
        if not _holds_single_values(saved, len(leaves(old))):
            raise LearnedError(path)
        if all(each is not ABSENT for each in (old, new, saved)):
            self.restarted.append((path, saved, new))
        return new


def _built(build: Callable[[], Any]) -> Any:
    with global_randomness(0):
        return decode(*encode({"state": build()}), FORMAT_VERSION)["state"]


def _at(state: Any, path: Path) -> Any:
    for key in path:
        try:
            state = state[key]
        except (LookupError, TypeError):
            return ABSENT
    return state


def _same(first: Any, second: Any) -> bool:
    if first is ABSENT or second is ABSENT:
        return first is second
    return digest_of(("", first)) == digest_of(("", second))


def _holds_single_values(value: Any, count: int) -> bool:
    found = leaves(value)
    return len(found) == count and all(np.prod(getattr(each, "shape", ())) == 1 for each in found)
