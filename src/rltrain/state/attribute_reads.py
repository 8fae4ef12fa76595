"""Finds out whether a user's classes read an attribute, without running them."""

import dis
import inspect
import types
from collections.abc import Collection, Iterator
from typing import Any

from rltrain.state.checksums import names_in
from rltrain.system.imports import is_users_module


def reads_attribute(classes: Collection[type], name: str) -> bool:
    """Return whether these classes, or the user's functions and classes that they name, use `x.name` or "name"."""
    packages = {cls.__module__.partition(".")[0] for cls in classes}
    pending: list[Any] = list(classes)
    visited = set()
    while pending:
        item = pending.pop()
        if isinstance(item, property | staticmethod | classmethod):
            item = item.fget if isinstance(item, property) else item.__func__
        if not isinstance(item, type | types.FunctionType) or item in visited:
            continue
        visited.add(item)
        module = item.__module__ or ""
        if module.partition(".")[0] not in packages and not is_users_module(module):
            continue
        if isinstance(item, type):
            # From Python 3.14, a function lists a class's annotated names.
            pending += [*item.__bases__, *(value for key, value in vars(item).items() if "__annotate" not in key)]
            continue
        if hasattr(item, "__wrapped__"):
            pending.append(item.__wrapped__)
        if name in _attributes_and_texts(item.__code__):
            return True
        names = set(names_in(item.__code__))
        named = list(map(item.__globals__.get, names))
        pending += named + [vars(each).get(key) for each in named if inspect.ismodule(each) for key in names]
    return False


def _attributes_and_texts(code: types.CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, types.CodeType):
            yield from _attributes_and_texts(instruction.argval)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST") and isinstance(instruction.argval, str):
            yield instruction.argval
