"""Reads `key=value` arguments with Hydra's grammar, keeping paths and names as the text that was typed."""

import copy
import re
from functools import lru_cache
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from rltrain.config.keys import holds_arguments, identical
from rltrain.config.omega import escaped
from rltrain.config.variables import by_name
from rltrain.config.yaml_files import check_size, too_large
from rltrain.errors import InputError

# The grammar would read 2026_01_05 as a number, and reject `=` or an accent.
_ONE_PATH = ("run_dir", "out", "record", "name", "options", "hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir")
# These may also be swept, so a comma separates values unless the value is quoted.
_PATHS = ("init_from", "algo.demonstrations", "algo.teacher", "experiment", "eval.options")
_SWEEP_FUNCTION = re.compile(r"(glob|choice|sort|shuffle)\(.*\)")
# Quoted text, or what lies between the commas and brackets of a value. In a mapping, a colon ends a key too.
_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_WORD = re.compile(rf"{_QUOTED}|\$\{{[^}}]*\}}|\w+\s*[(:=]|[^\s,()\[\]{{}}][^,()\[\]{{}}]*")
_CHOICE = re.compile(rf"{_QUOTED}|[^\s,][^,]*")


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def spell(value: Any, is_literal: bool = True) -> str:
    """Write a plain value in the override grammar. With `is_literal`, a `${` in its text is escaped."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{spell(part, is_literal)}" for key, part in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(spell(part, is_literal) for part in value) + "]"
    if isinstance(value, str):
        return quote(escaped(value) if is_literal else value)
    return "null" if value is None else str(value).lower()


def protect_paths(arguments: list[str], sweeping: bool = False) -> list[str]:
    """Quote paths, and any other plain text that the grammar would reject."""
    protected = []
    for argument in arguments:
        key, equals, value = argument.partition("=")
        is_function = key.lstrip("+") in _PATHS and _SWEEP_FUNCTION.fullmatch(value)
        is_literal = value == "null" or re.fullmatch(r"'.*'|\".*\"", value) or is_function
        if equals and not is_literal and key.lstrip("+") in _ONE_PATH + _PATHS and not value.startswith("["):
            parts = value.split(",") if sweeping and key.lstrip("+") in _PATHS else [value]
            value = ",".join(map(quote, parts))
        elif equals and not re.fullmatch(r"[\w-]+|[\d.e-]+", value, re.ASCII):  # parsing is slow
            value = _with_text_quoted(value)
        protected.append(key + equals + value)
    return protected


def _with_text_quoted(value: str) -> str:
    if ".nan" not in value.lower() and ".inf" not in value.lower() and _is_readable(value):
        return value
    if re.match(r"[\[{(]|\w+\(", value):  # a list, a mapping or a function, in which a mistake stays one
        quoted = _WORD.sub(lambda word: word[0] if word[0][-1] in "(:=" else _as_text(word[0]), value)
    else:
        quoted = _CHOICE.sub(lambda choice: _as_text(choice[0]), value)
    return quoted if _is_readable(quoted) else value


def _as_text(word: str) -> str:
    if number := re.fullmatch(r"([-+]?)\.(nan|inf)\s*", word, re.IGNORECASE):  # as YAML spells them
        return number[1] + number[2]
    is_unbalanced = word[0] in "'\"" or any(word.count(a) != word.count(b) for a, b in ("()", "[]", "{}"))
    return word if is_unbalanced or _is_readable(word) else quote(word.strip())


def _is_readable(value: str) -> bool:
    try:
        parse([f"key={value}"])
    except InputError:
        return False
    return True


def parse(arguments: list[str], loader: ConfigLoader | None = None) -> list[Override]:
    """Parse the overrides. With a `loader`, `glob(*)` can list a group's options."""
    parsed = []
    for argument in arguments:
        try:
            # A function such as shuffle may give another value each time.
            parsed.append(_parse_one(argument) if "(" in argument else copy.deepcopy(_parse_once(argument)))
            parsed[-1].config_loader = loader
        except RecursionError:
            raise too_large(f"{argument:.40}...") from None
        except HydraException as error:
            problem = str(error).splitlines()[0]
            raise InputError(f"cannot read {argument:.200}: {problem:.200}. {_remedy(argument)}") from None
        check_size(parsed[-1].value(), f"{argument:.40}...", parsed[-1].key_or_group.count(".") + 1)
    return parsed


def _parse_one(argument: str) -> Override:
    return OverridesParser.create().parse_overrides([argument])[0]


# A sweep's jobs share nearly all their arguments.
_parse_once = lru_cache(4096)(_parse_one)


def _remedy(argument: str) -> str:
    key, equals, value = argument.partition("=")
    if not equals:
        return "Write it as key=value."
    if not key.isascii() or re.search(r"[{,]\s*(['\"]|[^,:{}]*[^\x00-\x7f])[^,:{}]*:", value):
        return "A key with an accent or quotes can be given only in a file: +experiment=FILE."
    if value.startswith("("):
        return "Write a list or a tuple as [a,b]."
    return "Quote a value with symbols: \"key='a b'\"."


def with_secrets_by_name(override: Override) -> Override:
    """Replace each secret with the variable that holds it, since a sweep stores and prints its overrides."""
    key = override.key_or_group
    if not holds_arguments(key) or (override.is_sweep_override() and not override.is_choice_sweep()):
        return override
    is_sweep = override.is_sweep_override()
    choices = parse([f"key={text}" for text in override.sweep_string_iterator()]) if is_sweep else [override]
    values = [choice.value() for choice in choices]
    named = [by_name(key, value) for value in values]
    if identical(named, values):
        return override
    text = ",".join(spell(value, is_literal=False) for value in named)
    return parse([f"{override.get_key_element()}={text}"], override.config_loader)[0]


def parse_values(arguments: list[str]) -> dict[str, Any]:
    """Return the `key=value` arguments of a command other than training, by key."""
    values = {}
    for override in parse(protect_paths(arguments)):
        if override.is_sweep_override() or override.is_delete():
            raise InputError(f"{override.input_line} should give one value.")
        values[override.key_or_group] = override.value()
    return values


def check_tags(override: Override) -> None:
    """Refuse any sweep tag but `log` on an interval, which is the only one that rltrain's sweeper reads."""
    tags: set[str] = getattr(override.value(), "tags", set()) if override.is_sweep_override() else set()
    if unused := sorted(tags - ({"log"} if override.is_interval_sweep() else set())):
        raise InputError(f"{override.input_line}: the tag {unused[0]} has no effect. Only an interval takes one, log.")


def first_of_sweep(override: Override) -> str:
    """Return the override's text, with only the first value if it is a sweep."""
    if not override.is_sweep_override():
        return override.input_line or ""
    if override.is_interval_sweep():
        return f"{override.get_key_element()}={override.value().start}"  # type: ignore[union-attr]
    if (first := next(override.sweep_string_iterator(), None)) is None:
        raise InputError(f"{override.input_line} gives no values.")
    return f"{override.get_key_element()}={first}"
