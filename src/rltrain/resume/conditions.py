"""Records what exact resuming depends on besides the saved state: the software, the hardware, the code and the data."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from rltrain.algorithms.base import Algorithm
from rltrain.config.settings import RunSettings
from rltrain.envs.factory import EnvFactory
from rltrain.setup.plan import Plan
from rltrain.state.identity import Identity, identity_of, module_checksums, short_checksum
from rltrain.system.machine import installed_version, processor_name


class Conditions:
    def __init__(self, plan: Plan, algorithm: Algorithm, callbacks: Iterable[object]) -> None:
        self.plan = plan
        self.algorithm = algorithm
        # Each of the user's modules is read now, since its file may be edited while the run goes on.
        modules = map(_module_of, _targets(plan.settings, plan.source.factory))
        self.code = module_checksums([*modules, *(type(callback).__module__ for callback in callbacks)])
        self.data = None if algorithm.dataset is None else algorithm.dataset.checksum()

    def save(self) -> dict[str, Any]:
        return {"arithmetic": self._arithmetic(), "code": self.code, "data": self.data}

    def _arithmetic(self) -> dict[str, Any]:
        """Return the settings and versions that change the last bits of the weights."""
        context = self.algorithm.context
        return {
            "device": self.plan.device.type,
            "threads": self.plan.threads,
            "compile": context.compiler.enabled,
            "cuda_graphs": context.compiler.captures,
            "ranks": context.ranks.count,
            "torch": str(torch.__version__),
        } | {name: installed_version(name) for name in ("rltrain", "numpy", "gymnasium", "mujoco", "ale-py")}

    def hardware(self) -> dict[str, str]:
        """Return this rank's processor and GPU. Another model rounds differently."""
        device = self.plan.device
        gpu = {"the GPU": torch.cuda.get_device_name(device)} if device.type == "cuda" else {}
        return {"the processor": f"{processor_name()} ({torch.backends.cpu.get_cpu_capability()})"} | gpu

    def differences(self, tree: dict[str, Any], saved_hardware: dict[str, str]) -> Iterator[str]:
        """Yield each difference from the checkpoint that makes a resume inexact."""
        saved = tree["arithmetic"] | saved_hardware
        for key, now in (self._arithmetic() | self.hardware()).items():
            if (before := saved.get(key, now)) != now:
                yield f"{key} was {before}, now {now}"
        if not self.plan.source.factory.is_bundled:
            yield from tree.get("env_caveats", [])  # only a migration adds these
        if edited := [name for name, checksum in self.code.items() if tree["code"].get(name, checksum) != checksum]:
            yield f"the code of {', '.join(sorted(edited))} has changed"
        if tree["data"] not in (None, self.data):
            yield "the demonstrations have changed"
        if (replay := self.algorithm.replay) is None:
            return
        if not (saved_replay := tree["learner"]["replay"]):
            cause = "given up" if tree["chunks"] else "not saved (checkpoint.replay=false)"
            yield f"the replay buffer was {cause}, so it fills again first"
        elif reason := replay.storage.why_inexact(saved_replay["storage"]):
            yield reason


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
        factory.script.target if factory.script else "",
        *(script.target for script in factory.players),
        f"{factory.given.module}:" if factory.given else "",
        *(str(options.get("_target_", "")) for options in settings.wrappers.values()),
    ]


def _module_of(target: str) -> str:
    return target.rpartition(":" if ":" in target else ".")[0].removesuffix(".py").replace("/", ".")
