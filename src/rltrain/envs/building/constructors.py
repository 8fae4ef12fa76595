"""Inspects an env's or a wrapper's constructor, and passes it `env_index` if it takes that argument."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

INDEX = "env_index"


def parameters(constructor: Any) -> tuple[set[str], bool]:
    """Return the names of the constructor's parameters, and whether it takes `**kwargs`."""
    try:
        declared = inspect.signature(constructor).parameters.values()
    except (TypeError, ValueError):
        return set(), False
    takes_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared)
    return {parameter.name for parameter in declared}, takes_kwargs


def takes_index(constructor: Any) -> bool:
    """Return whether it has an `env_index` parameter. A class is assumed to pass `**kwargs` on to its base class."""
    for candidate in constructor.__mro__ if isinstance(constructor, type) else [constructor]:
        names, takes_kwargs = parameters(candidate)
        if INDEX in names or not takes_kwargs:
            return INDEX in names
    return False


def call_with_index(make: Callable[..., Any], kwargs: Mapping[str, Any], index: int, constructor: Any) -> Any:
    """Call `make`, which passes its arguments on to `constructor`. An `env_index` in `kwargs` takes precedence."""
    if not takes_index(constructor):
        try:
            return make(**kwargs)
        except TypeError as error:
            # If a function forwards its **kwargs, only this error shows that the env requires the index.
            if not ("required" in str(error) and repr(INDEX) in str(error) and parameters(constructor)[1]):
                raise
    return make(**{INDEX: index, **kwargs})


def hides_index(constructor: Any, env_class: type) -> bool:
    """Return whether the env's `env_index` keeps its default, because a function with only `**kwargs` constructs it."""
    if takes_index(constructor) or not parameters(constructor)[1] or INDEX not in parameters(env_class)[0]:
        return False
    return inspect.signature(env_class).parameters[INDEX].default is not inspect.Parameter.empty
