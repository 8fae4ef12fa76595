"""Imports that can fail for a reason the user can fix: their own modules, and extras."""

import importlib
import os
import sys
from types import ModuleType
from typing import Any

from rltrain.errors import InputError, suggest


def install_hint(extra: str) -> str:
    return f"Install it with `pip install '.[{extra}]'` in rltrain's folder."


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"{error.name} is missing: it is part of the {extra} extra. {install_hint(extra)}") from error


def import_user_module(name: str) -> ModuleType:
    """Import a module that may be a loose file in the working folder, leaving no `__pycache__` there."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    previous = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        return importlib.import_module(name.removesuffix(".py").replace("/", "."))
    except ModuleNotFoundError as error:
        raise InputError(
            f"cannot import {name}: {error}. Install that module, or run from the folder that holds it."
        ) from error
    except Exception as error:
        raise InputError(f"importing {name} raised {type(error).__name__}: {error}") from error
    finally:
        sys.dont_write_bytecode = previous


def import_object(target: str) -> Any:
    """The object named by `module:name`, or by Hydra's spelling `module.name`."""
    module_name, _, name = target.rpartition(":" if ":" in target else ".")
    if not module_name:
        raise InputError(f"{target} is not of the form module:Name.")
    module = import_user_module(module_name)
    if not hasattr(module, name):
        public = [attribute for attribute in dir(module) if not attribute.startswith("_")]
        raise InputError(f"{module_name} has no {name}. {suggest(name, public)}")
    return getattr(module, name)
