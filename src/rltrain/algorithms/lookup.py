"""Finds the class that `algo.kind` names."""

import importlib
import pkgutil

import rltrain.algorithms
from rltrain.algorithms.base import Algorithm
from rltrain.errors import InputError, suggest
from rltrain.system.imports import import_object


def find_algorithm(kind: object) -> type[Algorithm]:
    if isinstance(kind, str) and ":" in kind:
        return _own_algorithm(kind)
    modules = [module.name for module in pkgutil.iter_modules(rltrain.algorithms.__path__)]
    if isinstance(kind, str) and kind in modules:
        module = importlib.import_module(f"rltrain.algorithms.{kind}")
        for name, member in vars(module).items():
            if name.lower() == kind and isinstance(member, type):
                return member
        raise InputError(f"algo.kind={kind} needs a class named {kind.upper()} in algorithms/{kind}.py.")
    kinds = [name.lower() for name in rltrain.algorithms.__all__ if name.lower() in modules]
    raise InputError(f"unknown algo.kind {kind}. {suggest(str(kind), kinds)} Your own is named as module:Class.")


def _own_algorithm(kind: str) -> type[Algorithm]:
    found = import_object(kind)
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        raise InputError(f"algo.kind={kind} is no algorithm. Make it a subclass of one from rltrain.algorithms.")
    return found
