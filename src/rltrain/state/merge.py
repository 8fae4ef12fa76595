"""Adapts saved state to new settings, by comparing what a constructor builds from the old ones and the new."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from rltrain.state.attribute_values import digest_of, leaves
from rltrain.state.encoding import decode, encode
from rltrain.system.global_random import global_randomness

KeyPath = tuple[Any, ...]
ABSENT = object()


class StateMerge:
    """`build` constructs an object from the `old` or the `new` settings, and returns its saved state.

    A value that is equal under both does not depend on the settings, so it stays as saved. Any other takes the new
    value, even a single number that training has changed, such as an adaptive learning rate.
    """

    def __init__(self, build: Callable[[Any], Any], old: Any, new: Any, refusal: Callable[..., Exception]) -> None:
        self.old = _build_state(build, old)
        self.new = _build_state(build, new)
        self.old_again = self.old if _same(self.old, self.new) else _build_state(build, old)
        self.refusal = refusal  # gives the error for a trained array whose initial value would change
        self.restarted: list[tuple[KeyPath, Any, Any]] = []  # each restarted number's path, saved and new value

    def __call__(self, saved: Any, *path: Any) -> Any:
        """Return what to load in place of `saved`, which is at this path within the state."""
        old, new = (_value_at(state, path) for state in (self.old, self.new))
        if _same(old, new):
            return saved
        if all(isinstance(state, dict) for state in (old, new, saved)):
            parts = {key: self(saved.get(key, ABSENT), *path, key) for key in saved | new}
            return {key: part for key, part in parts.items() if part is not ABSENT}
        if all(type(state) is type(saved) in (list, tuple) and len(state) == len(saved) for state in (old, new)):
            return type(saved)(self(part, *path, index) for index, part in enumerate(saved))
        if not _same(old, _value_at(self.old_again, path)):  # it differs at every construction, like a timestamp
            return saved
        if all(isinstance(state, deque) for state in (old, new, saved)) and _same(list(old), list(new)):
            return deque(saved, new.maxlen)
        if _same(old, saved) or _same(new, saved):
            return new
        sizes = [np.prod(getattr(leaf, "shape", ())) for leaf in leaves(saved)]
        if sizes != [1] * len(leaves(old)):
            raise self.refusal(path)
        if all(state is not ABSENT for state in (old, new, saved)):
            self.restarted.append((path, saved, new))
        return new


def _build_state(build: Callable[[Any], Any], settings: Any) -> Any:
    with global_randomness(0):
        return decode(*encode({"state": build(settings)}))["state"]


def _value_at(state: Any, path: KeyPath) -> Any:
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
