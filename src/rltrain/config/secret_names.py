"""Recognises a secret by its name, so that a run stores the variable that holds it, and not its value."""

import os
import re
from collections.abc import Iterator
from typing import Any

from rltrain.config.variables import argument_mappings
from rltrain.trust.secrets import MARK, SHORTEST_MASKED, is_interpolation

# A secret's name ends like this. `token_file` and `max_tokens` are no secrets.
_SECRET = re.compile(
    r"(token|pass(word|wd|phrase|code)|secret|credentials?|(api|access|secret|private|auth|licen[cs]e)[_-]?key"
    r"|(\b|_)(auth|authorization|bearer|login|pin|pwd))$",
    re.IGNORECASE,
)


def is_secret_name(name: str) -> bool:
    return bool(_SECRET.search(name)) and name != "PWD"


def arguments_in(values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each single value among the arguments of a user's own code, with its dotted key."""
    for section, holder in values.items():
        for _, name in argument_mappings({section: holder}):
            yield from _single_values(f"{section}.{name}", holder[name])


def _single_values(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for name, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _single_values(f"{key}.{name}", part)
    else:
        yield key, value


def is_bare_secret(key: str, value: Any) -> bool:
    """Return whether a secret is given by value. A small number is more likely part of the task, as in a game."""
    is_text = isinstance(value, str) and value != "" and not is_interpolation(value)
    return (is_text or (type(value) is int and len(str(value)) >= SHORTEST_MASKED)) and is_secret_name(key)


def _interpolation_for(key: str, value: Any) -> str | None:
    """Return the interpolation that reads this secret from the environment, or None if no variable holds it."""
    if not is_bare_secret(key, value):
        return None
    names = [name for name, text in os.environ.items() if text == str(value) and re.fullmatch(r"[A-Za-z]\w*", name)]
    # A short value may equal that of an unrelated variable by chance.
    names = [*filter(is_secret_name, names)] or (names if len(str(value)) >= SHORTEST_MASKED else [])
    if not names:
        return None
    return f"{MARK}{min(names)}}}" if isinstance(value, str) else f"${{oc.decode:{MARK}{min(names)}}}}}"


def by_name(key: str, value: Any) -> Any:
    """Return the value at this key, with each secret that a variable holds replaced by its interpolation."""
    if isinstance(value, dict):
        return {name: by_name(f"{key}.{name}", part) for name, part in value.items()}
    if isinstance(value, list):
        return [by_name(f"{key}.{index}", part) for index, part in enumerate(value)]
    return _interpolation_for(key, value) or value


def name_secrets(values: dict[str, Any]) -> None:
    """Apply `by_name` to all the arguments of a config, in place."""
    for holder, name in argument_mappings(values):
        if isinstance(holder[name], dict):
            holder[name] = by_name(str(name), holder[name])
