"""Reads which arguments a constructor takes, and gives it `env_index` if that is one of them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

INDEX = "env_index"


def parameters(constructor: Any) -> tuple[set[str], bool]:
    """Their names, and whether it takes any other too."""
    try:
        found = inspect.signature(constructor).parameters.values()
    except (TypeError, ValueError):
        return set(), False
    return {each.name for each in found}, any(each.kind is each.VAR_KEYWORD for each in found)


def takes_index(constructor: Any) -> bool:
    """Whether it names `env_index`. The `**kwargs` of a class are taken to go to its base class."""
    for candidate in constructor.__mro__ if isinstance(constructor, type) else [constructor]:
        names, takes_any = parameters(candidate)
        if INDEX in names or not takes_any:
            return INDEX in names
    return False


def call_with_index(make: Callable[..., Any], kwargs: Mapping[str, Any], index: int, constructor: Any) -> Any:
    """Call `make`, which passes its arguments on to `constructor`. An index among the user's `kwargs` wins."""
    if not takes_index(constructor):
        try:
            return make(**kwargs)
        except TypeError as error:
            # A function that passes its **kwargs on shows only now that the env requires the index.
            if not ("required" in str(error) and repr(INDEX) in str(error) and parameters(constructor)[1]):
                raise
    return make(**{INDEX: index, **kwargs})


def hides_index(constructor: Any, env_class: type) -> bool:
    """Whether the env would take an index, but is left with its default by a function that has only `**kwargs`."""
    if takes_index(constructor) or not parameters(constructor)[1] or INDEX not in parameters(env_class)[0]:
        return False
    return inspect.signature(env_class).parameters[INDEX].default is not inspect.Parameter.empty
