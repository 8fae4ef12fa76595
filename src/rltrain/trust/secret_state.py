"""Keeps secrets out of the state that a checkpoint holds for a user's env, callbacks, network and algorithm.

A callback that does `self.token = token` is saved with the interpolation, and restored with the variable's value.
"""

import copy
import re
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from rltrain.trust.secrets import MARK, labels, masked

# The entries of a checkpoint that hold users' state.
_USERS_ENTRIES = ("attributes", "ranks")
# A masked value is stored as a string that begins with the name of its original type.
_PREFIX = "<masked {}>"
_MASKED = re.compile(r"<masked (str|bytes|int|float)>(.*)", re.DOTALL)
_TYPES: dict[str, Callable[[str], Any]] = {
    "str": str,
    "bytes": lambda text: text.encode(errors="surrogateescape"),
    "int": int,
    "float": float,
}


def without_secrets(tree: dict[str, Any]) -> dict[str, Any]:
    return _convert_users_state(tree, _mask) if labels else tree


def with_secrets(tree: dict[str, Any], replaced: Mapping[str, str] = {}) -> dict[str, Any]:
    """Put the secrets that this command has already revealed back into a checkpoint. No variable is read here.

    `replaced` maps an interpolation that the settings no longer use to the value that has replaced it.
    """
    values = {label: str(secret) for secret, label in labels.items()} | dict(replaced)
    return _convert_users_state(tree, partial(_unmask, values)) if values else tree


def _convert_users_state(tree: dict[str, Any], convert: Callable[[Any, bool], Any]) -> dict[str, Any]:
    return tree | {key: _convert(tree[key], convert, key == "attributes") for key in _USERS_ENTRIES if key in tree}


def _convert(value: Any, convert: Callable[[Any, bool], Any], is_users: bool) -> Any:
    """Apply `convert` to every leaf. `is_users` is false for rltrain's counters, which may equal a secret by chance."""
    if isinstance(value, dict):
        result = copy.copy(value)
        result.clear()
        for key, part in value.items():
            is_within = is_users or key in ("attributes", "callbacks", "state_dict")
            result[convert(key, False) if is_users else key] = _convert(part, convert, is_within)
        return result
    if isinstance(value, list | tuple | set | frozenset | deque):
        parts = [_convert(part, convert, is_users) for part in value]
        if isinstance(value, deque):
            return deque(parts, value.maxlen)
        return tuple(parts) if isinstance(value, tuple) else type(value)(parts)
    return convert(value, is_users)


def _mask(value: Any, is_users: bool) -> Any:
    if type(value) in (str, bytes) or (is_users and type(value) in (int, float) and str(value) in labels):
        text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
        if masked(text) != text:
            return _PREFIX.format(type(value).__name__) + masked(text)
    return value


def _unmask(values: dict[str, str], value: Any, _: bool) -> Any:
    if not isinstance(value, str) or not (match := _MASKED.fullmatch(value)):
        return value
    kind, text = match.groups()
    pattern = "|".join(map(re.escape, sorted(values, key=len, reverse=True)))
    if MARK in re.sub(pattern, "", text):  # it needs a variable that has not been revealed yet
        return value
    try:
        return _TYPES[kind](re.sub(pattern, lambda label: values[label[0]], text))
    except ValueError:  # the variable's new value is not a number
        return value
