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
    """Make a trained policy act with the kernels of a run in float32."""
    return nullcontext() if device.type == "cpu" else exact_kernels(in_tf32=False)


@contextmanager
def exact_kernels(in_tf32: bool) -> Iterator[None]:
    """Make a GPU choose the same kernels in every process, with this precision for products and convolutions."""
    matmul: Any = torch.backends.cuda.matmul
    was_tf32 = matmul.fp32_precision == "tf32"
    try:
        matmul.allow_tf32 = in_tf32  # this sets fp32_precision too, and torch requires that the two agree
        with cudnn_switches(enabled=True, benchmark=False, deterministic=True, allow_tf32=in_tf32):
            yield
    finally:
        matmul.allow_tf32 = was_tf32
