"""Imports that can fail for a reason the user can fix: their own modules, and extras."""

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

# The packages of the modules that a config names. rltrain's own dependencies never count as the user's.
_named_packages: set[str] = set()
_DEPENDENCIES = {"ale_py", "gymnasium", "mpe2", "pettingzoo", "rltrain", "torch"}
# The packages of the envs that come with rltrain or its extras. No file in the working folder can stand in for one.
ENV_PACKAGES = {"ale_py", "gymnasium", "lbforaging", "minatar", "minigrid", "mpe2", "pettingzoo"}
_EXTRAS = {
    "lbforaging": "multiagent",
    "minatar": "minatar",
    "minigrid": "minigrid",
    "mpe2": "multiagent",
    "pettingzoo": "multiagent",
}


def install_hint(extra: str) -> str:
    return f"Install it with `pip install '.[{extra}]'` in rltrain's folder."


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"{error.name} is missing: it is part of the {extra} extra. {install_hint(extra)}") from error


def require_extra(module: str, extra: str) -> None:
    """Without importing it."""
    if importlib.util.find_spec(module) is None:
        raise InputError(f"{module} is missing: it is part of the {extra} extra. {install_hint(extra)}")


def is_users_module(name: str) -> bool:
    """Whether it is imported, and is neither Python's, rltrain's nor installed as a release."""
    file = getattr(sys.modules.get(name), "__file__", None)
    package = name.partition(".")[0]
    is_known = package == "rltrain" or package in sys.stdlib_module_names
    return bool(file) and not is_known and not _is_installed(package, str(file))


@cache
def _is_installed(package: str, file: str) -> bool:
    """In an environment, or by `pip install --target`, which leaves the package's record beside it."""
    folders = Path(file).parents
    return any(folder.name in ("site-packages", "dist-packages") for folder in folders) or any(
        folder.name == package and any(folder.parent.glob(f"{package}-*.dist-info")) for folder in folders
    )


def is_named_by_user(name: str) -> bool:
    """Whether this module's package holds an env, a wrapper or a callback that the user named, installed or not."""
    return name.partition(".")[0] in _named_packages - _DEPENDENCIES


def own_code(*classes: type) -> Callable[[str], bool]:
    """A test, by a module's name, for the code behind these classes: a user's loose files, and their packages."""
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
        with global_randomness(0):  # what it draws as it loads is then the same in every worker, and after a resume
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
    """The object named by `module:name`, or by Hydra's spelling `module.name`."""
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
