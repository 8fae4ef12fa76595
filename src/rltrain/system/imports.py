"""Imports users' modules and optional packages, with errors that say how to fix a failure."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from rltrain.errors import InputError, suggest
from rltrain.system.global_random import global_randomness
from rltrain.system.tracebacks import describe_error

# The packages of the modules that a config names. rltrain's own dependencies never count as the user's code.
_named_packages: set[str] = set()
_DEPENDENCIES = {"ale_py", "gymnasium", "mpe2", "pettingzoo", "rltrain", "torch"}
# The packages of the envs that ship with rltrain or its extras. A file in the working folder must not shadow them.
ENV_PACKAGES = {"ale_py", "gymnasium", "lbforaging", "minatar", "minigrid", "mpe2", "pettingzoo"}
_EXTRAS = dict.fromkeys(("lbforaging", "mpe2", "pettingzoo"), "multiagent")
_EXTRAS |= {"minatar": "minatar", "minigrid": "minigrid"}


def install_hint(extra: str) -> str:
    return f"Install it with `pip install '.[{extra}]'` in rltrain's folder."


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"{error.name} is missing: it is part of the {extra} extra. {install_hint(extra)}") from error


def require_extra(module: str, extra: str) -> None:
    """Check that an optional package is installed, without importing it."""
    if importlib.util.find_spec(module) is None:
        raise InputError(f"{module} is missing: it is part of the {extra} extra. {install_hint(extra)}")


def is_users_module(name: str) -> bool:
    """Return whether a module is imported and is not part of Python, of rltrain or of an installed package."""
    file = getattr(sys.modules.get(name), "__file__", None)
    package = name.partition(".")[0]
    is_known = package == "rltrain" or package in sys.stdlib_module_names
    return bool(file) and not is_known and not _is_installed(package, str(file))


@cache
def _is_installed(package: str, file: str) -> bool:
    """Return whether a file is in site-packages, or beside the dist-info that `pip install --target` writes."""
    folders = Path(file).parents
    return any(folder.name in ("site-packages", "dist-packages") for folder in folders) or any(
        folder.name == package and any(folder.parent.glob(f"{package}-*.dist-info")) for folder in folders
    )


def is_named_by_user(name: str) -> bool:
    """Return whether this module's package, installed or not, has an env, wrapper or callback that the user named."""
    return name.partition(".")[0] in _named_packages - _DEPENDENCIES


def own_code(*classes: type) -> Callable[[str], bool]:
    """Return a function that tells whether a module is the user's, or is in the package of one of these classes."""
    packages = {base.__module__.partition(".")[0] for kind in classes for base in kind.__mro__}
    packages -= {"rltrain", "torch", *sys.stdlib_module_names}
    return cache(lambda name: name.partition(".")[0] in {*packages, "__main__"} or is_users_module(name))


def import_user_module(name: str) -> ModuleType:
    """Import a module that may be a loose file in the working folder, leaving no `__pycache__` there."""
    module = name.removesuffix(".py").replace("/", ".")
    if os.getcwd() not in sys.path and module.partition(".")[0] not in ENV_PACKAGES:
        sys.path.append(os.getcwd())
    _named_packages.add(package := module.partition(".")[0])
    if package in _EXTRAS:
        require_extra(package, _EXTRAS[package])
    previous = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        with global_randomness(0):  # then random draws at import are the same in every process
            return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"cannot import {name}: {error}. Install that module, or run from the folder that holds it."
        ) from error
    except (Exception, SystemExit) as error:
        raise InputError(f"importing {name} raised{describe_error(error)}") from error
    finally:
        sys.dont_write_bytecode = previous


def import_object(target: str) -> Any:
    """Import the object named by `module:name`, or by Hydra's spelling `module.name`."""
    module_name, _, name = target.rpartition(":" if ":" in target else ".")
    if not module_name:
        raise InputError(f"{target} is not of the form module:Name.")
    module = import_user_module(module_name)
    if not hasattr(module, name) and module_name == "__main__":
        raise InputError(
            f"{name} was defined in the script or notebook that began this run, so only that can continue it. "
            "Define it there again, or move it to a module for your next run."
        )
    if not hasattr(module, name):
        public = [attribute for attribute in dir(module) if not attribute.startswith("_")]
        raise InputError(f"{module_name} has no {name}. {suggest(name, public)}")
    return getattr(module, name)
