"""Checksums of the user's own code that a run depends on, so that a resume can tell that it was edited."""

import ast
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.util import resolve_name
from pathlib import Path

from rltrain.system.imports import is_users_module
from rltrain.training.plan import Plan


def code_checksums(plan: Plan, callbacks: Iterable[object]) -> dict[str, int]:
    """By module: those of the env, wrappers, encoder, algorithm and callbacks, and the others that these import."""
    settings = plan.settings
    spec = plan.source.factory.spec()
    entry_point = spec.entry_point if spec else None
    targets = [
        settings.env.id,
        entry_point if isinstance(entry_point, str) else f"{getattr(entry_point, '__module__', '')}:",
        settings.network.encoder,
        plan.algo.kind,
        f"{given.module}:" if (given := plan.source.factory.given) else "",
        *(f"{type(callback).__module__}:" for callback in callbacks),
        *(str(options.get("_target_", "")) for options in settings.wrappers.values()),
    ]
    pending = [_module_of(target) for target in targets]
    found: dict[str, int] = {}
    while pending:
        name = pending.pop()
        if name in found or not is_users_module(name):
            continue
        module = sys.modules[name]
        with suppress(OSError, SyntaxError, ValueError, ImportError):
            found[name], imported = _examine(Path(str(module.__file__)).read_bytes(), name, module.__package__)
            pending += imported
    return found


@lru_cache(256)
def _examine(source: bytes, name: str, package: str | None) -> tuple[int, list[str]]:
    """The checksum of its syntax tree, which comments and layout leave alone, and what it imports."""
    tree = ast.parse(source)
    imported = list(_imports(tree, package))
    if name == "__main__":  # the rest of a script is its call of train, which changes to train on
        tree.body = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    return zlib.crc32(ast.unparse(tree).encode()), imported


def _module_of(target: str) -> str:
    return target.rpartition(":" if ":" in target else ".")[0].removesuffix(".py").replace("/", ".")


def _imports(tree: ast.Module, package: str | None) -> Iterator[str]:
    """Names that may be modules."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)
