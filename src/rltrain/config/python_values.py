"""Converts a config from Python into the plain values that YAML would have given."""

import os
import sys
from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np

from rltrain.config.keys import holds_arguments
from rltrain.envs.scripts.script import name_object
from rltrain.errors import InputError

_POLICY_KEYS = ("eval.baselines", "algo.teacher", "env.opponents", "eval.opponents")


def importable_name(value: Any) -> str | None:
    """Return `module:Name` for a class or function at the top level of its module, and otherwise None."""
    name = getattr(value, "__qualname__", "")
    module = getattr(value, "__module__", "")
    return f"{module}:{name}" if name and getattr(sys.modules.get(module), name, None) is value else None


def plain_config(config: Any) -> dict[str, Any]:
    if not isinstance(config, Mapping):
        raise InputError(f"config= takes a dict, as in {{'algo': {{'lr': 1e-3}}}}, but got {config!r:.60}.")
    return _plain(config, "")


def _plain(value: Any, key: str) -> Any:
    if isinstance(value, Mapping):
        return _plain_mapping(value, key)
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist(), key)
    if isinstance(value, list | tuple) or type(value).__name__ == "ListConfig":
        return [_plain(part, key) for part in value]
    if isinstance(value, os.PathLike) or type(value).__name__ == "device":
        return str(value)
    if isinstance(value, bool | int | float | str | None) and not isinstance(value, Enum):
        return value
    if key in _POLICY_KEYS:
        return importable_name(value) or name_object(value)
    is_named_by_key = key in ("algo.kind", "env", "env.id", "network", "network.encoder") or key.endswith("._target_")
    if is_named_by_key and (name := importable_name(value)):
        return name
    remedy = (
        "Define it at the top level of a module, a script or a notebook."
        if is_named_by_key and callable(value)
        else "Give numbers, text, lists and dicts. An env that needs more goes in env=, and a callback in callbacks=."
    )
    raise InputError(f"{key} is {value!r:.60}, which a run's config cannot hold. {remedy}")


def _plain_mapping(mapping: Mapping[Any, Any], key: str) -> dict[Any, Any]:
    """Convert a mapping, and nest its dotted keys, except among a user's own arguments."""
    result: dict[Any, Any] = {}
    for name, part in mapping.items():
        full_key = f"{key}.{name}".lstrip(".")
        keeps_dots = holds_arguments(key) or key == "search.space"
        if isinstance(name, str) and "." in name and not keeps_dots:
            first, _, rest = name.partition(".")
            _merge(result, _plain_mapping({first: {rest: part}}, key), key)
        else:
            _merge(result, {name: _plain(part, full_key)}, key)
    return result


def _merge(target: dict[Any, Any], values: dict[Any, Any], key: str) -> None:
    for name, value in values.items():
        full_key = f"{key}.{name}".lstrip(".")
        if name not in target:
            target[name] = value
        elif isinstance(value, dict) and isinstance(target[name], dict):
            _merge(target[name], value, full_key)
        elif full_key in ("algo", "network", "env") and {type(value), type(target[name])} == {str, dict}:
            # As in {"algo": "sac", "algo.lr": 1e-3}.
            choice, keys = (value, target[name]) if isinstance(value, str) else (target[name], value)
            target[name] = keys
            target.setdefault("defaults", []).append({f"override /{name}": choice})
        else:
            raise InputError(f"config= gives {full_key} twice. Leave one out.")
