"""Converts plain values to and from OmegaConf, which has no null key and reads `${` in text as an interpolation."""

import re
from enum import Enum
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, InterpolationKeyError, OmegaConfBaseException

from rltrain.config.keys import find, lay_over, map_tree
from rltrain.config.variables import resolve_but_secrets
from rltrain.errors import InputError
from rltrain.trust.secrets import is_interpolation


class _Key(Enum):
    NULL = "null"


def escaped(values: Any) -> Any:
    """Escape each `${` in the values, except in text that reads an environment variable."""

    def escape(value: Any) -> Any:
        is_literal = isinstance(value, str) and not is_interpolation(value)
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if is_literal else value

    return map_tree(values, escape)


def to_omega(values: dict[str, Any]) -> DictConfig:
    try:
        return OmegaConf.create(map_tree(values, None, lambda key: _Key.NULL if key is None else key))
    except OmegaConfBaseException as error:
        raise _explained(error) from None


def from_omega(config: Any, resolve: bool = False) -> Any:
    """Return plain values. Arguments that read an environment variable are never resolved, as they may be secrets."""
    try:
        values = resolve_but_secrets(config) if resolve else OmegaConf.to_container(config)
    except OmegaConfBaseException as error:
        raise _explained(error) from None
    return map_tree(values, None, lambda key: None if key is _Key.NULL else key)


def resolved_over(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the overrides, by dotted key, with their interpolations resolved against `config`."""
    if "${" not in repr(overrides):
        return overrides
    values = escaped(config)
    for key, value in overrides.items():
        lay_over(values, key, value)
    values = from_omega(to_omega(values), resolve=True)
    return {key: find(values, key) if "${" in repr(value) else value for key, value in overrides.items()}


def _explained(error: OmegaConfBaseException) -> InputError:
    is_about_text = isinstance(error, GrammarParseError | InterpolationKeyError)
    remedy = ". If it is plain text, write \\${ for ${." if is_about_text else ""
    return InputError(f"{error.full_key}: {str(error).splitlines()[0]}{remedy}")
