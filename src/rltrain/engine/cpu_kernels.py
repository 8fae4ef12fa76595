"""Faster spellings of a few operations, which the compiler substitutes when it traces for a CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

# Multiply-adds. Below this, a thin product is quicker as a plain loop that fuses with its neighbours.
TINY_PRODUCT = 70_000
THIN = 4


def _mm(left: Tensor, right: Tensor) -> Any:
    (rows, inner) = left.shape
    columns = right.shape[1]
    if rows * inner * columns <= TINY_PRODUCT:  # either loop runs along contiguous memory
        if min(rows, columns) <= THIN and left.stride(1) == right.stride(0) == 1:
            return (left[:, None] * right.t()).sum(-1)
        if min(rows, inner) <= THIN and right.stride(1) == 1:
            return (left[:, :, None] * right).sum(1)
    return NotImplemented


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
    aten.baddbmm.default: _with_bias(torch.bmm),
    aten.tanh.default: _tanh,
}
