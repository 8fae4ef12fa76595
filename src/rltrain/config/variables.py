"""Resolves a config, except for the environment variables that only a user's own arguments read.

Such a variable may hold a secret, so its interpolation stays. A variable that an ordinary setting reads, such as
`seed` or `run_dir`, is no secret: it is resolved everywhere.
"""

import re
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rltrain.config.omegaconf_internals import resolvers
from rltrain.trust.secrets import ENTRY, MARK, leaves, register_entry_resolver, revealed, variables_in

WITH_ARGUMENTS = ("env", "eval", "network", "wrappers", "callbacks")
# These say which class an entry is, and when it applies.
_NOT_ARGUMENTS = ("_target_", "only")


def resolve_but_secrets(config: Any) -> Any:
    """Return plain values. The other keys that an argument refers to are written into it, so it stands alone."""
    if "oc.env" not in repr(OmegaConf.to_container(config)):
        return OmegaConf.to_container(config, resolve=True)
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
            return calls.as_interpolations(values)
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

    def as_interpolations(self, values: Any) -> Any:
        if isinstance(values, dict):
            return {key: self.as_interpolations(part) for key, part in values.items()}
        if isinstance(values, list):
            return [self.as_interpolations(part) for part in values]
        return self._expand(values) if isinstance(values, str) and (self.stem in values or MARK in values) else values
