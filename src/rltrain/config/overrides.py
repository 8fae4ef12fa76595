"""Reads `key=value` arguments with Hydra's grammar, keeping paths and names as the text that was typed."""

import json
import re
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from rltrain.errors import InputError

# The grammar would read 2026_01_05 as a number, and reject `=` or an accent.
_ONE_PATH = ("run_dir", "out", "record")
# These may also be swept, so a comma separates values unless the value is quoted.
_PATHS = ("init_from", "algo.demonstrations", "experiment")


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def spell(value: Any) -> str:
    """A plain value as it would be typed."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{spell(part)}" for key, part in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(spell, value)) + "]"
    return quote(value) if isinstance(value, str) else json.dumps(value)


def protect_paths(arguments: list[str], sweeping: bool = False) -> list[str]:
    protected = []
    for argument in arguments:
        key, equals, value = argument.partition("=")
        is_literal = value == "null" or re.fullmatch(r"'.*'|\".*\"", value)
        if equals and not is_literal and key.lstrip("+") in _ONE_PATH + _PATHS and not value.startswith("["):
            parts = value.split(",") if sweeping and key.lstrip("+") in _PATHS else [value]
            argument = f"{key}={','.join(map(quote, parts))}"
        protected.append(argument)
    return protected


def parse(arguments: list[str], loader: ConfigLoader | None = None) -> list[Override]:
    """The `loader` lets `glob(*)` list a group."""
    parser = OverridesParser.create(loader)
    parsed = []
    for argument in arguments:
        try:
            parsed += parser.parse_overrides([argument])
        except (HydraException, RecursionError) as error:
            remedy = "Write it as key=value." if "=" not in argument else "Quote a value with symbols: \"key='a b'\"."
            raise InputError(f"cannot read {argument:.200}: {str(error).splitlines()[0]:.200}. {remedy}") from None
    return parsed


def parse_values(arguments: list[str]) -> dict[str, Any]:
    """The arguments of a command other than training, by key."""
    values = {}
    for override in parse(protect_paths(arguments)):
        if override.is_sweep_override() or override.is_delete():
            raise InputError(f"{override.input_line} should give one value.")
        values[override.key_or_group] = override.value()
    return values


def first_of_sweep(override: Override) -> str:
    """The override as a line with one value."""
    if not override.is_sweep_override():
        return override.input_line or ""
    if override.is_interval_sweep():
        return f"{override.get_key_element()}={override.value().start}"  # type: ignore[union-attr]
    if (first := next(override.sweep_string_iterator(), None)) is None:
        raise InputError(f"{override.input_line} gives no values.")
    return f"{override.get_key_element()}={first}"
