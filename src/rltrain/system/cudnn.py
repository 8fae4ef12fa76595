"""Sets cuDNN's global flags. `torch.backends.cudnn.flags` cannot be used: it raises once `fp32_precision` is set."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch


@contextmanager
def cudnn_switches(**values: bool) -> Iterator[None]:
    """Set these flags for the block. Afterwards restore all the flags, including any that the block changed."""
    cudnn: Any = torch.backends.cudnn
    before = {name: getattr(cudnn, name) for name in ("enabled", "benchmark", "deterministic")}
    precisions = {part: part.fp32_precision for part in (cudnn.conv, cudnn.rnn)}
    try:
        for name, value in values.items():
            setattr(cudnn, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(cudnn, name, value)
        if any(part.fp32_precision != precision for part, precision in precisions.items()):
            cudnn.allow_tf32 = "tf32" in precisions.values()  # torch requires it to agree with fp32_precision
            for part, precision in precisions.items():
                part.fp32_precision = precision


def as_in_training(device: torch.device) -> AbstractContextManager[None]:
    """Make a trained policy act with the kernels that it was trained with."""
    return nullcontext() if device.type == "cpu" else exact_convolutions()


def exact_convolutions() -> AbstractContextManager[None]:
    """Make cuDNN choose the same float32 kernels in every process."""
    return cudnn_switches(enabled=True, benchmark=False, deterministic=True, allow_tf32=False)
