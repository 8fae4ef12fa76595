"""cuDNN's global switches.

`torch.backends.cudnn.flags` is of no use for them: it raises once anything has set torch's `fp32_precision`.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch


@contextmanager
def cudnn_switches(**values: bool) -> Iterator[None]:
    """Set some switches. Afterwards all of them are as they were, whoever changed them meanwhile."""
    cudnn = torch.backends.cudnn
    before = {name: getattr(cudnn, name) for name in ("enabled", "benchmark", "deterministic")}
    precisions = {part: part.fp32_precision for part in (cudnn.conv, cudnn.rnn)}  # type: ignore[attr-defined]
    try:
        for name, value in values.items():
            setattr(cudnn, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(cudnn, name, value)
        if any(part.fp32_precision != precision for part, precision in precisions.items()):
            cudnn.allow_tf32 = "tf32" in precisions.values()  # torch wants its older switch to agree with the newer
            for part, precision in precisions.items():
                part.fp32_precision = precision


def exact_convolutions() -> AbstractContextManager[None]:
    """Have cuDNN choose the same float32 kernels in every process."""
    return cudnn_switches(enabled=True, benchmark=False, deterministic=True, allow_tf32=False)
