"""Identifies the code that a module's name refers to, without importing it.

The same name can mean the user's file in one folder, and a stranger's in another.
"""

import ast
import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

_INSTALLED = {"site-packages", "dist-packages"}


def origins(name: str, may_be_stale: bool = False) -> Iterator[str]:
    """Yield the module's path, which survives an edit, and then a checksum of its code, which survives a move.

    It yields nothing for a missing module. `may_be_stale` allows a cached checksum, which misses edits to its imports.
    """
    name = name.removesuffix(".py").replace("/", ".")
    package = name.partition(".")[0]
    if package == "__main__":
        yield "the caller's script"
    elif package and (spec := _find_package(package)):
        places = spec.submodule_search_locations or ([str(spec.origin)] if spec.has_location else [])
        roots = tuple(str(Path(place).absolute().parent) for place in places)
        if all(Path(root).name in _INSTALLED and root != os.getcwd() for root in roots):
            yield "installed"
        elif not (files := _files_of(name, roots)):
            yield ascii(roots)  # an import hook provides it
        else:
            yield ascii([os.path.realpath(file) for file in files])
            stamps = tuple(os.path.getmtime(file) for file in files if file.exists())
            yield _cached_checksum(name, roots, stamps) if may_be_stale else _checksum(name, roots)


def _find_package(name: str) -> ModuleSpec | None:
    """Look where `import_user_module` would: on the path, and then in the working folder."""
    importlib.invalidate_caches()
    with suppress(ValueError, ImportError):
        spec = importlib.util.find_spec(name)
        return spec if spec and spec.origin else PathFinder.find_spec(name, [*sys.path, os.getcwd()]) or spec
    return None


@lru_cache(64)
def _cached_checksum(name: str, roots: tuple[str, ...], _: tuple[float, ...]) -> str:
    return _checksum(name, roots)


def _files_of(name: str, roots: tuple[str, ...]) -> dict[Path, str]:
    """Return the files under `roots` that importing the module would run, each with the name of its package."""
    files = {}
    parts = name.split(".")
    folders = list(roots)
    for count, part in enumerate(parts, 1):
        if not part or (spec := PathFinder.find_spec(part, folders)) is None:
            break
        is_package = spec.submodule_search_locations is not None
        if spec.origin:
            files[Path(spec.origin)] = ".".join(parts[: count if is_package else count - 1])
        folders = [os.path.join(folder, part) for folder in folders] if is_package else []
    return files


def _checksum(name: str, roots: tuple[str, ...]) -> str:
    """Return a checksum of the module, and of the modules under `roots` that it imports."""
    contents: dict[Path, bytes] = {}
    pending = [name]
    seen = set(pending)
    while pending:
        for file, package in _files_of(pending.pop(), roots).items():
            if file not in contents:
                with suppress(OSError):
                    contents[file] = file.read_bytes()
                    pending += sorted(new := _imports(contents[file], package) - seen)
                    seen |= new
    return hashlib.sha256(b"".join(hashlib.sha256(code).digest() for code in contents.values())).hexdigest()


@lru_cache(1024)
def _imports(source: bytes, package: str) -> set[str]:
    try:
        return set(imported_names(ast.parse(source), package))
    except (SyntaxError, ValueError, ImportError):
        return set()


def imported_names(tree: ast.Module, package: str | None) -> Iterator[str]:
    """Yield the names in its import statements that may be modules."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)
