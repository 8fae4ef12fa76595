"""Chooses the device that a run uses."""

import logging
import re
import warnings

import torch

from rltrain.errors import InputError
from rltrain.runtime.ranks import Ranks

log = logging.getLogger("rltrain")


def choose_device(name: str, local_rank: int = 0, local_count: int = 1) -> torch.device:
    """Return the device that `name` means for the process `local_rank`, of `local_count` on this machine."""
    # torch reports a driver that is too old only as a warning.
    with warnings.catch_warnings(record=True, action="always") as caught:
        gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    cause = "".join(f" {str(warning.message).partition(' (Triggered')[0]}" for warning in caught[:1])
    if name == "auto" and not gpus:
        if cause:
            log.warning("Using the CPU, because torch cannot use the GPU:%s", cause)
        return torch.device("cpu")
    ranks = max(local_count, local_rank + 1)
    one_for_each_rank = name in ("auto", "cuda")
    if one_for_each_rank and 0 < gpus < ranks:
        raise InputError(
            f"each rank needs a GPU of its own, and this machine has more ranks than its {gpus}. "
            f"Give torchrun --nproc-per-node={gpus}, or use device=cpu."
        )
    try:
        device = torch.device(f"cuda:{local_rank}" if one_for_each_rank else name)
    except RuntimeError:
        raise InputError(f"device={name} is not allowed: it should be auto, cpu, cuda, cuda:N or mps.") from None
    if (device.type == "cuda" and device.index >= gpus) or (name == "mps" and not torch.backends.mps.is_available()):
        raise InputError(
            f"device={name} is missing: torch {torch.__version__} sees {gpus} CUDA GPUs.{cause} Use device=cpu."
        )
    if device.type == "cuda" and (reason := _missing_kernels(device)):
        # A rank cannot fall back alone: the others would wait for it on their GPUs.
        if name != "auto" or Ranks.from_environment().count > 1:
            raise InputError(f"{reason}. Install a build of torch for that GPU, or use device=cpu.")
        log.warning("Using the CPU: %s.", reason)
        return torch.device("cpu")
    return device


def _missing_kernels(device: torch.device) -> str | None:
    """Return why this build of torch cannot run on the GPU, or None. It runs no kernel, so it takes no GPU memory."""
    major, minor = torch.cuda.get_device_capability(device)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # Machine code runs on later GPUs of its own generation, and PTX ("compute") on all later ones. ROCm has neither.
    fits = (
        (int(built_major), int(built_minor)) <= (major, minor) and (kind == "compute" or int(built_major) == major)
        for kind, built_major, built_minor in built
    )
    if not built or any(fits):
        return None
    return f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(device)} (sm_{major}{minor})"
