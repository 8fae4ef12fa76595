"""Records what exact resuming depends on besides the saved state: the software, the hardware, the code and the data."""

from collections.abc import Iterator
from typing import Any

import torch

from rltrain.algorithms.base import Algorithm
from rltrain.setup.plan import Plan
from rltrain.system.machine import installed_version, processor_name


class Conditions:
    def __init__(self, plan: Plan, algorithm: Algorithm, code: dict[str, int]) -> None:
        self.plan = plan
        self.algorithm = algorithm
        self.code = code  # a checksum for each of the user's modules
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
            "precision": self.plan.settings.precision,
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
