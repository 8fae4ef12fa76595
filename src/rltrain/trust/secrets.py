"""Resolves the arguments that come from environment variables, and keeps their values out of all output.

Settings hold such an argument as its interpolation, such as `${oc.env:TOKEN}`. Only the code that builds an env, a
wrapper, an encoder or a callback reveals its value. From then on, `masked` replaces that value with the interpolation.
"""

import json
import os
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, cast
from urllib.parse import quote

from rltrain.errors import InputError

# Text that contains this is an OmegaConf interpolation. All other text in a run's settings is literal.
MARK = "${oc.env:"
# The name of the resolver that picks one argument from a variable that holds a whole mapping.
ENTRY = "rltrain.entry"
# A shorter value, such as 3 or "true", turns up in ordinary text too often to be masked there.
SHORTEST_MASKED = 6

# It maps each revealed value to the text that is shown in its place.
labels: dict[Any, str] = {}


def is_interpolation(value: Any) -> bool:
    return isinstance(value, str) and MARK in value


def leaves(values: Any) -> Iterator[Any]:
    if isinstance(values, dict | list | tuple):
        for part in values.values() if isinstance(values, dict) else values:
            yield from leaves(part)
    else:
        yield values


def variables_in(values: Any) -> list[str]:
    """Return the names of the environment variables that these arguments read."""
    texts = filter(is_interpolation, leaves(values))
    return sorted({name for text in texts for name in re.findall(r"(?<!\\)(?:\\\\)*\$\{oc\.env:\s*([\w.-]+)", text)})


def revealed(values: Any, key: str) -> Any:
    """Return the arguments at `key` with each interpolation resolved. They must be the user's own, or trusted."""
    if isinstance(values, dict):
        return {name: revealed(part, f"{key}.{name}") for name, part in values.items()}
    if isinstance(values, list):
        return [revealed(part, key) for part in values]
    return _resolve(values, key) if is_interpolation(values) else values


def _resolve(text: str, key: str) -> Any:
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    names = variables_in(text)
    for name in os.environ.keys() & names:
        hide(os.environ[name], f"{MARK}{name}}}")
    register_entry_resolver()
    try:
        (value,) = cast(list[Any], OmegaConf.to_container(OmegaConf.create([text]), resolve=True))
    except OmegaConfBaseException:  # its message may quote a part of the secret
        if unset := [name for name in names if name not in os.environ]:
            raise InputError(f"{key} is {text}, but the variable {unset[0]} is not set. Export it first.") from None
        raise InputError(f"{key} is {text}, which cannot be resolved. Check the variable's value.") from None
    is_whole = not isinstance(value, dict | list)
    for number, part in enumerate(leaves(value)):
        if str(part) not in text:  # otherwise it is the interpolation's default, which is no secret
            hide(part, text if is_whole else f"{text}[{number}]")
    return value


def register_entry_resolver() -> None:
    from omegaconf import OmegaConf

    if not OmegaConf.has_resolver(ENTRY):
        OmegaConf.register_new_resolver(ENTRY, lambda name, mapping: mapping[name])


def hide(value: Any, label: str) -> None:
    """Mask this value from now on, including its repr, JSON and URL encodings, and each of its lines."""
    if len(str(value)) < SHORTEST_MASKED:
        return
    labels[value] = labels.pop(value, label)  # the latest value of a label comes last
    text = str(value)
    spellings = [text, repr(text)[1:-1], json.dumps(text)[1:-1], quote(text, safe="", errors="replace")]
    for number, spelling in enumerate([*spellings, *(line.strip() for line in text.splitlines())]):
        if len(spelling) >= SHORTEST_MASKED:
            labels.setdefault(spelling, f"{label}#{number}" if number else label)


def masked(text: str) -> str:
    return _pattern(tuple(labels)).sub(lambda match: labels.get(match[0], match[0]), text) if labels else text


@lru_cache(1)
def _pattern(values: tuple[Any, ...]) -> re.Pattern[str]:
    """Match any of the values, longest first. Labels match too, so that masking a text twice changes nothing."""
    texts = sorted({*map(str, values), *labels.values()}, key=len, reverse=True)
    return re.compile("|".join(rf"(?<![\d.]){text}(?!\d)" if text.isdigit() else re.escape(text) for text in texts))
