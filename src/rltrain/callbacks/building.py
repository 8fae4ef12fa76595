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


def build_callbacks(configured: dict[str, Any], given: Iterable[Callback]) -> dict[str, Callback]:
    """By name. One that was given from Python has that of its class."""
    callbacks = {name: _construct(name, options) for name, options in configured.items()}
    for callback in given:
        stem = type(callback).__name__
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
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
    for own in dir(callback):
        if own.lstrip("_").startswith("on_") and own not in HOOKS and not mentions([callback], own):
            nearest = difflib.get_close_matches(own, HOOKS, n=1, cutoff=0.75)
            hint = f"Did you mean {nearest[0]}?" if nearest else f"The hooks are {', '.join(HOOKS)}."
            raise InputError(f"{name}.{own} would never be called. {hint}")
    for hook in HOOKS:
        parameters = list(inspect.signature(getattr(Callback, hook)).parameters)
        try:
            inspect.signature(getattr(callback, hook)).bind(*parameters[1:])
        except TypeError:
            raise InputError(f"{name}.{hook} should be written as {hook}({', '.join(parameters)}).") from None
    if overrides(callback, "state_dict") != overrides(callback, "load_state_dict"):
        raise InputError(f"{name} needs both state_dict and load_state_dict, or neither.")


def mentions(callbacks: Iterable[object], name: str) -> bool:
    """Whether their methods, or the functions beside those that they call, use this attribute's name."""
    kinds = {kind for callback in callbacks for kind in type(callback).__mro__} - {Callback}
    members = [inspect.unwrap(getattr(each, "__func__", each)) for kind in kinds for each in vars(kind).values()]
    pending = [each for each in members if isinstance(each, types.FunctionType)]
    visited = set(pending)
    while pending:
        function = pending.pop()
        if name in (names := set(names_in(function.__code__))):
            return True
        for other in map(function.__globals__.get, names):
            if isinstance(other, types.FunctionType) and other.__module__ == function.__module__:
                pending += [other] * (other not in visited)
                visited.add(other)
    return False
