"""Finds the user's code that a run depends on, so that a resume, `eval` and `report` can tell when it was edited."""

import sys
from collections.abc import Iterable

from rltrain.config.settings import RunSettings
from rltrain.envs.factory import EnvFactory
from rltrain.setup.plan import Plan
from rltrain.state.identity import Identity, identity_of, module_checksums, short_checksum


def code_checksums(plan: Plan, callbacks: Iterable[object]) -> dict[str, int]:
    """Return a checksum for each module of the env, wrappers, encoder, algorithm and callbacks, and their imports."""
    modules = map(_module_of, _targets(plan.settings, plan.source.factory))
    return module_checksums([*modules, *(type(callback).__module__ for callback in callbacks)])


def code_identity(plan: Plan, checksums: dict[str, int]) -> Identity:
    """Return what a summary records: the modules' `checksums`, and what a script or a notebook has defined."""
    identity: Identity = {name: short_checksum(value) for name, value in checksums.items() if name != "__main__"}
    for target in _targets(plan.settings, plan.source.factory):
        module, _, name = target.replace("__main__.", "__main__:").partition(":")
        if module == "__main__" and hasattr(sys.modules[module], name):
            identity |= identity_of(getattr(sys.modules[module], name), name)
    given_env = plan.source.factory.given
    return identity | (given_env.identity if given_env else {})


def edited_modules(settings: RunSettings, factory: EnvFactory, recorded: Identity) -> list[str]:
    """Return the user's modules, of those that this process has imported, that differ from a summary's record."""
    now = module_checksums(map(_module_of, _targets(settings, factory)))
    return sorted(name for name in now.keys() & recorded.keys() if recorded[name] != short_checksum(now[name]))


def _targets(settings: RunSettings, factory: EnvFactory) -> list[str]:
    """Return every setting that may name code as `module:name` or `module.name`."""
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


def _module_of(target: str) -> str:
    return target.rpartition(":" if ":" in target else ".")[0].removesuffix(".py").replace("/", ".")
