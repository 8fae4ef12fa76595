"""Builds a run's callbacks, and refuses those whose hooks would never be called."""

import difflib
import inspect
import itertools
import types
from collections.abc import Iterable
from typing import Any

from rltrain.callbacks.base import Callback
from rltrain.errors import InputError
from rltrain.state.checksums import names_in
from rltrain.system.imports import import_object
from rltrain.system.tracebacks import describe_error
from rltrain.trust.secrets import revealed

HOOKS = tuple(name for name in vars(Callback) if name.startswith("on_"))


def build_callbacks(configured: dict[str, Any], from_python: Iterable[Callback]) -> dict[str, Callback]:
    """Return the callbacks by name. One that comes from Python is named after its class."""
    callbacks = {name: _construct(name, options) for name, options in configured.items()}
    for callback in from_python:
        class_name = type(callback).__name__
        names = itertools.chain([class_name], (f"{class_name}_{number}" for number in itertools.count(2)))
        callbacks[next(name for name in names if name not in callbacks)] = callback
    for callback in callbacks.values():
        _check(callback)
    return callbacks


def _construct(name: str, options: dict[str, Any]) -> Any:
    constructor = import_object(options["_target_"])
    arguments = revealed({key: value for key, value in options.items() if key != "_target_"}, f"callbacks.{name}")
    try:
        return constructor(**arguments)
    except Exception as error:
        raise InputError(f"building callbacks.{name} raised{describe_error(error)}") from error


def overrides(callback: Callback, name: str) -> bool:
    return getattr(getattr(callback, name), "__func__", None) is not getattr(Callback, name)


def _check(callback: Any) -> None:
    if isinstance(callback, type):
        raise InputError(f"a callback is an object, and {callback.__name__} is its class. Write {callback.__name__}().")
    name = type(callback).__name__
    if not isinstance(callback, Callback):
        raise InputError(f"a {name} is no callback. Use a subclass of rltrain.Callback.")
    for method in dir(callback):
        if method.lstrip("_").startswith("on_") and method not in HOOKS and not mentions([callback], method):
            nearest = difflib.get_close_matches(method, HOOKS, n=1, cutoff=0.75)
            hint = f"Did you mean {nearest[0]}?" if nearest else f"The hooks are {', '.join(HOOKS)}."
            raise InputError(f"{name}.{method} would never be called. {hint}")
    for hook in HOOKS:
        parameters = list(inspect.signature(getattr(Callback, hook)).parameters)
        try:
            inspect.signature(getattr(callback, hook)).bind(*parameters[1:])
        except TypeError:
            raise InputError(f"{name}.{hook} should be written as {hook}({', '.join(parameters)}).") from None
    if overrides(callback, "state_dict") != overrides(callback, "load_state_dict"):
        raise InputError(f"{name} needs both state_dict and load_state_dict, or neither.")


def mentions(objects: Iterable[object], name: str) -> bool:
    """Return whether the objects' methods, or the functions that these call in their own module, use this name."""
    classes = {base for instance in objects for base in type(instance).__mro__} - {Callback}
    members = [inspect.unwrap(getattr(member, "__func__", member)) for cls in classes for member in vars(cls).values()]
    pending = {member for member in members if isinstance(member, types.FunctionType)}
    visited = set()
    while pending:
        visited.add(function := pending.pop())
        if name in (names := set(names_in(function.__code__))):
            return True
        called = [value for value in map(function.__globals__.get, names) if isinstance(value, types.FunctionType)]
        pending |= {other for other in called if other.__module__ == function.__module__} - visited
    return False
