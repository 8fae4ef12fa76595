"""Faster spellings of a few operations, which the compiler substitutes when it traces for a CPU."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rltrain.engine.torch_internals import onednn_linear
from rltrain.system.machine import processor_name

aten = torch.ops.aten

# Multiply-adds. Below the first, calling BLAS costs more than a plain loop that fuses with its neighbours.
# Above the second, oneDNN repays its set-up where it helps at all.
TINY_PRODUCT = 70_000
LARGE_PRODUCT = 4_000_000
MAX_UNROLLED_BATCH = THIN = 4

_library = torch.library.Library("rltrain", "DEF")
_library.define("onednn_mm(Tensor left, Tensor right) -> Tensor")
_library.impl("onednn_mm", lambda a, b: onednn_linear(a, b.t()), "CPU")
_library.impl("onednn_mm", lambda a, b: a.new_empty(a.shape[0], b.shape[1]), "Meta")


@cache
def _onednn_is_faster() -> bool:
    """MKL uses AVX-512 only on Intel's CPUs, where it wins. On AMD's, oneDNN doubles its rate."""
    backends = torch.backends
    has_both = backends.mkl.is_available() and backends.mkldnn.is_available()
    return has_both and backends.cpu.get_cpu_capability() == "AVX512" and "AMD" in processor_name()


def _is_large(left: Tensor, right: Tensor) -> bool:
    rows, inner, columns = *left.shape[-2:], right.shape[-1]
    gains = left.dtype == torch.float32 and _onednn_is_faster()
    return gains and rows * inner * columns >= LARGE_PRODUCT and min(rows, inner, columns) >= 32


def _mm(left: Tensor, right: Tensor) -> Any:
    (rows, inner) = left.shape
    columns = right.shape[1]
    if rows * inner * columns <= TINY_PRODUCT:  # either loop runs along contiguous memory
        if min(rows, columns) <= THIN and left.stride(1) == right.stride(0) == 1:
            return (left[:, None] * right.t()).sum(-1)
        if min(rows, inner) <= THIN and right.stride(1) == 1:
            return (left[:, :, None] * right).sum(1)
    return torch.ops.rltrain.onednn_mm(left, right) if _is_large(left, right) else NotImplemented


def _bmm(left: Tensor, right: Tensor) -> Any:
    if len(left) > MAX_UNROLLED_BATCH or not _is_large(left, right):
        return NotImplemented
    return torch.stack([torch.ops.rltrain.onednn_mm(*pair) for pair in zip(left, right)])


def _with_bias(multiply: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Any]:
    """BLAS would first copy the bias into every row. Added afterwards, it fuses with the activation."""

    def multiply_and_add(bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
        return NotImplemented if factors else multiply(left, right) + bias

    return multiply_and_add


def _tanh(x: Tensor) -> Tensor:
    """Several times quicker than the library's, and within 2e-7 of it."""
    return 2 * torch.sigmoid(2 * x) - 1


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    aten.mm.default: _mm,
    aten.addmm.default: _with_bias(torch.mm),
    aten.bmm.default: _bmm,
    aten.baddbmm.default: _with_bias(torch.bmm),
    aten.tanh.default: _tanh,
}
