"""Finds the class that `algo.kind` names."""

import rltrain.algorithms
from rltrain.algorithms.base import Algorithm
from rltrain.errors import InputError, suggest
from rltrain.system.imports import import_object


def find_algorithm(kind: object) -> type[Algorithm]:
    if isinstance(kind, str) and ":" in kind:
        return _own_algorithm(kind)
    module = rltrain.algorithms.module_of(str(kind))
    if module is None:
        kinds = [name.lower() for name in rltrain.algorithms.__all__ if not name.endswith(("Settings", "Policy"))]
        raise InputError(f"unknown algo.kind {kind}. {suggest(str(kind), kinds)} Name your own as module:Class.")
    for name, member in vars(module).items():
        if name.lower() == kind and isinstance(member, type):
            return member
    raise InputError(f"algo.kind={kind} needs a class named {str(kind).upper()} in {module.__name__}.")


def _own_algorithm(kind: str) -> type[Algorithm]:
    found = import_object(kind)
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        raise InputError(f"algo.kind={kind} is no algorithm. Make it a subclass of one from rltrain.algorithms.")
    return found
