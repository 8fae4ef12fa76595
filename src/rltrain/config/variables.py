"""Resolves a config, except for the environment variables that only a user's own arguments read.

Such a variable may hold a secret, so its interpolation stays. A variable that an ordinary setting reads, such as
`seed` or `run_dir`, is no secret: it is resolved everywhere. A secret that is given by value is recognised by its
name, and the variable that holds it is stored in its place.
"""

import os
import re
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rltrain.config.keys import map_tree
from rltrain.config.omegaconf_internals import resolvers
from rltrain.errors import InputError
from rltrain.trust.secrets import (
    ENTRY,
    MARK,
    SHORTEST_MASKED,
    is_interpolation,
    leaves,
    register_entry_resolver,
    revealed,
    variables_in,
)

WITH_ARGUMENTS = ("env", "eval", "network", "wrappers", "callbacks")
# These say which class an entry is, and when it applies.
_NOT_ARGUMENTS = ("_target_", "only")
# A secret's name ends like this. `token_file` and `max_tokens` are no secrets.
_SECRET = re.compile(
    r"(token|pass(word|wd|phrase|code)|secret|credentials?|(api|access|secret|private|auth|licen[cs]e)[_-]?key"
    r"|(\b|_)(auth|authorization|bearer|login|pin|pwd))$",
    re.IGNORECASE,
)


def resolve_but_secrets(config: Any) -> Any:
    """Return plain values. The other keys that an argument refers to are written into it, so it stands alone."""
    if "oc.env" not in repr(OmegaConf.to_container(config)):
        return OmegaConf.to_container(config, resolve=True)
    evaluation = OmegaConf.to_container(config).get("eval") if OmegaConf.is_dict(config) else None  # type: ignore[union-attr]
    if (
        isinstance(evaluation, dict)
        and isinstance(options := evaluation.get("options"), list)
        and variables_in(options)
    ):
        raise InputError("a run stores its scenarios, so they cannot read a variable. Pass a secret in eval.kwargs.")
    register_entry_resolver()
    public: set[str] = set()
    while True:
        calls = _DeferredCalls(public)
        try:
            values = calls.resolve(config)
            needed = calls.variables(list(ordinary_values(values)))
        except OmegaConfBaseException as error:  # a variable may give the name of a key
            if not (needed := calls.variables(str(error))):
                raise
        if not needed:
            return map_tree(values, calls.as_interpolation)
        public |= needed


def argument_mappings(values: Any) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Yield where each mapping of a user's own arguments is, as its holder and its key."""
    for section, holder in values.items() if isinstance(values, dict) else ():
        if section in ("env", "eval", "network") and isinstance(holder, dict) and "kwargs" in holder:
            yield holder, "kwargs"
        elif section in ("wrappers", "callbacks") and isinstance(holder, dict):
            names = [name for name, entry in holder.items() if not isinstance(entry, dict) or "_target_" in entry]
            yield from ((holder, name) for name in names)


def ordinary_values(values: Any) -> Iterator[Any]:
    """Yield every value that is not an argument of a user's own code."""
    arguments = [(holder[key], key) for holder, key in argument_mappings(values) if isinstance(holder[key], dict)]
    kept = {id(mapping): () if key == "kwargs" else _NOT_ARGUMENTS for mapping, key in arguments}
    pending = [values]
    while pending:
        if isinstance(value := pending.pop(), dict):
            pending += [value.get(name) for name in kept.get(id(value), value)]
        else:
            yield from leaves(value)


class _DeferredCalls:
    """Records each resolver call that depends on a secret, and returns a placeholder instead of making the call."""

    def __init__(self, public: set[str]) -> None:
        self.public = public
        self.stem = f"secret{uuid.uuid4().hex}"
        self.placeholder = re.compile(rf"{self.stem}x\d+x")
        self.interpolations: dict[str, str] = {}  # by placeholder
        self.names: dict[str, set[str]] = {}  # the variables that each placeholder depends on

    def resolve(self, config: Any) -> Any:
        # oc.select reads the config, which is gone by the time that a secret is revealed.
        deferring = {name: partial(self._call, name, call) for name, call in resolvers().items() if name != "oc.select"}
        with patch.dict(resolvers(), deferring):
            values = OmegaConf.to_container(config, resolve=True)
        for holder, key in argument_mappings(values):
            if isinstance(holder[key], str) and holder[key] in self.interpolations:
                holder[key] = self._split(holder[key], key)
        return values

    def _call(self, name: str, resolver: Callable[..., Any], *context: Any) -> Any:
        *_, arguments, _ = context
        names = self.variables(arguments)
        if name == "oc.env" and arguments and not self.variables(arguments[0]):
            names = set() if str(arguments[0]) in self.public else names | {str(arguments[0])}
        if not names:
            return resolver(*context)
        return self._defer(f"${{{name}:{','.join(map(self._spell, arguments))}}}", names)

    def _defer(self, interpolation: str, names: set[str]) -> str:
        placeholder = f"{self.stem}x{len(self.names)}x"
        self.interpolations[placeholder] = interpolation
        self.names[placeholder] = names
        return placeholder

    def _split(self, placeholder: str, key: Any) -> Any:
        """Give each argument its own interpolation, where one variable holds all of them."""
        whole = self.interpolations[placeholder]
        mapping = revealed(whole, str(key))
        if not isinstance(mapping, dict) or (key != "kwargs" and "_target_" not in mapping):
            return placeholder
        return {
            name: value
            if key != "kwargs" and name in _NOT_ARGUMENTS
            else self._defer(f"${{{ENTRY}:{self._spell(name)},{whole}}}", set(variables_in(whole)))
            for name, value in mapping.items()
        }

    def variables(self, values: Any) -> set[str]:
        texts = [leaf for leaf in leaves(values) if isinstance(leaf, str)]
        return {name for text in texts for mark in self.placeholder.findall(text) for name in self.names[mark]}

    def _spell(self, value: Any) -> str:
        """Write a resolver's argument in OmegaConf's syntax."""
        if OmegaConf.is_config(value):
            value = OmegaConf.to_container(value, resolve=True)
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{self._spell(part)}" for key, part in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(self._spell, value)) + "]"
        if not isinstance(value, str):
            return "null" if value is None else str(value).lower()
        if value in self.interpolations:
            return self.interpolations[value]
        is_word = re.fullmatch(r"[A-Za-z_]\w*", value, re.ASCII) and self.stem not in value
        if is_word and value.lower() not in ("null", "true", "false", "inf", "nan"):
            return value
        quoted = re.sub(r"(\\*)('|\Z)", lambda match: match[1] * 2 + ("\\'" if match[2] else ""), value)
        return f"'{self._expand(quoted)}'"

    def _expand(self, text: str) -> str:
        """Put each interpolation in its place, and escape the text around it."""
        pattern = rf"(\\*)(\$\{{|{self.placeholder.pattern})"
        return re.sub(pattern, lambda match: match[1] * 2 + self.interpolations.get(match[2], "\\${"), text)

    def as_interpolation(self, value: Any) -> Any:
        return self._expand(value) if isinstance(value, str) and (self.stem in value or MARK in value) else value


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
