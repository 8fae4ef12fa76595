"""Checksums of the user's own code that a run depends on, so that a resume, `eval` and `report` can tell an edit."""

import ast
import sys
import zlib
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from rltrain.config.settings import RunSettings
from rltrain.envs.factory import EnvFactory
from rltrain.setup.plan import Plan
from rltrain.state.identity import Identity, as_text, identity_of
from rltrain.system.imports import is_users_module
from rltrain.trust.module_origin import imported_names


def code_checksums(plan: Plan, callbacks: Iterable[object]) -> dict[str, int]:
    """By module: those of the env, wrappers, encoder, algorithm and callbacks, and the others that these import."""
    targets = _targets(plan.settings, plan.source.factory)
    return _checksums([*targets, *(f"{type(callback).__module__}:" for callback in callbacks)])


def code_identity(plan: Plan, checksums: dict[str, int]) -> Identity:
    """Return what a summary records: the modules' `checksums`, and what a script or a notebook has defined."""
    identity: Identity = {name: as_text(value) for name, value in checksums.items() if name != "__main__"}
    for target in _targets(plan.settings, plan.source.factory):
        module, _, name = target.replace("__main__.", "__main__:").partition(":")
        if module == "__main__" and hasattr(sys.modules[module], name):
            identity |= identity_of(getattr(sys.modules[module], name), name)
    given = plan.source.factory.given
    return identity | (given.identity if given else {})


def edited_modules(settings: RunSettings, factory: EnvFactory, recorded: Identity) -> list[str]:
    """Return the user's modules, of those that this process has imported, that differ from a summary's record."""
    now = {name: as_text(value) for name, value in _checksums(_targets(settings, factory)).items()}
    return sorted(name for name, text in now.items() if recorded.get(name, text) != text)


def _targets(settings: RunSettings, factory: EnvFactory) -> list[str]:
    spec = factory.spec()
    entry_point = spec.entry_point if spec else None
    return [
        settings.env.id,
        entry_point if isinstance(entry_point, str) else f"{getattr(entry_point, '__module__', '')}:",
        settings.network.encoder,
        settings.algo["kind"],
        f"{factory.given.module}:" if factory.given else "",
        *(str(options.get("_target_", "")) for options in settings.wrappers.values()),
    ]


def _checksums(targets: list[str]) -> dict[str, int]:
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
    imported = list(imported_names(tree, package))
    if name == "__main__":  # the rest of a script is its call of train, which changes to train on
        tree.body = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    return zlib.crc32(ast.unparse(tree).encode()), imported


def _module_of(target: str) -> str:
    return target.rpartition(":" if ":" in target else ".")[0].removesuffix(".py").replace("/", ".")
