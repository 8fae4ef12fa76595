"""Reads and writes nested values by dotted key. A user's own mappings may have keys that are numbers or hold dots.

An "argument" is an entry of a section's kwargs, of a wrapper or of a callback: no schema says what it may be.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from rltrain.errors import InputError


class _Absent:
    def __repr__(self) -> str:
        return "not given"


# Stands for a missing key. None cannot, since an argument may have that value.
ABSENT = _Absent()


def holds_arguments(key: str) -> bool:
    """Return whether the key names a mapping of arguments, or something within one."""
    return f"{key}.".startswith(("env.kwargs.", "eval.kwargs.", "network.kwargs.")) or key.startswith(
        ("wrappers.", "callbacks.")
    )


def is_argument(key: str) -> bool:
    """Return whether the key names an argument, or a part of one."""
    return holds_arguments(key) and key.count(".") > 1


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested mappings into one with dotted keys. An argument or an empty mapping stays a single value."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        is_section = isinstance(value, dict) and value and not is_argument(key)
        flat |= flatten(value, f"{key}.") if is_section else {key: value}
    return flat


def path_of(values: Any, key: str) -> list[Any]:
    """Split a dotted key into keys and indices, matching the ones in `values` for as long as there are any."""
    words = key.split(".")
    path = []
    while words:
        parts = list(values) if isinstance(values, dict) else range(len(values)) if isinstance(values, list) else []
        names = {spell(part): part for part in parts if not isinstance(part, str) for spell in (str, json.dumps)}
        names |= {part: part for part in parts if isinstance(part, str)}
        count = next((count for count in range(len(words), 0, -1) if ".".join(words[:count]) in names), 0)
        if not count:
            break
        path.append(names[".".join(words[:count])])
        values = values[path[-1]]
        words = words[count:]
    return path + words


def find(values: Any, key: str) -> Any:
    """Return the value at a dotted key, or ABSENT."""
    for part in path_of(values, key):
        values = _entry(values, part)
    return values


def lookup(values: Any, key: str) -> Any:
    """Return the value at a dotted key. A missing setting gives None, and a missing argument ABSENT."""
    value = find(values, key)
    return None if value is ABSENT and not is_argument(key) else value


def _entry(holder: Any, part: Any) -> Any:
    if isinstance(holder, dict):
        return holder.get(part, ABSENT)
    return holder[part] if isinstance(holder, list) and isinstance(part, int) else ABSENT


def assign(values: dict[str, Any], key: str, value: Any) -> None:
    """Set the value at a dotted key, in place. The value ABSENT deletes the key."""
    if value is ABSENT and find(values, key) is ABSENT:
        return
    if re.match(r"log\.info\.(?!\d+$)", key) and isinstance(listed := find(values, "log.info"), list):
        values["log"]["info"] = dict.fromkeys(listed, "last")  # a list of keys logs their last values
    path = path_of(values, key)
    holder: Any = values
    for depth, part in enumerate(path, 1):
        if isinstance(holder, list) and not isinstance(part, int):
            raise InputError(f"{key}: that list has {len(holder)} items, and no item {part}. Give the whole list.")
        if depth < len(path):
            if not isinstance(_entry(holder, part), dict | list):
                holder[part] = {}
            holder = holder[part]
    if value is ABSENT:
        del holder[path[-1]]
    else:
        holder[path[-1]] = value


def lay_over(values: dict[str, Any], key: str, value: Any) -> None:
    """Apply the override `key=value`. A mapping is merged into the present one, but `{}` empties an argument."""
    empties = value == {} and is_argument(key)
    assign(values, key, value if empties else merged(find(values, key), value))


def merged(under: Any, over: Any) -> Any:
    """Return `over`, merged into `under` at any depth where both are mappings."""
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {name: merged(under.get(name), value) for name, value in over.items()}


def identical(first: Any, second: Any) -> bool:
    """Return whether an env would see the same value: 1, 1.0 and true all differ, and NaN equals NaN."""
    if isinstance(first, dict) and isinstance(second, dict):
        first, second = (sorted([repr(name), part] for name, part in tree.items()) for tree in (first, second))
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(identical, first, second))
    return repr(first) == repr(second)


def map_tree(values: Any, on_value: Callable[[Any], Any] | None, on_key: Callable[[Any], Any] | None = None) -> Any:
    if isinstance(values, dict):
        return {on_key(key) if on_key else key: map_tree(part, on_value, on_key) for key, part in values.items()}
    if isinstance(values, list):
        return [map_tree(part, on_value, on_key) for part in values]
    return on_value(values) if on_value else values
