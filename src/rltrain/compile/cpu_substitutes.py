"""Faster equivalents of a few operations, which the compiler substitutes when it traces for a CPU."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from rltrain.compile.torch_internals import inductor_prims

aten = torch.ops.aten

# Up to this many multiply-adds, a thin matrix product is faster as a plain loop that fuses with its neighbours.
TINY_PRODUCT = 70_000
MAX_THIN_SIDE = 4
LONGEST_SORT = 128
# Shorter sums stay matrix products, since Inductor would unroll them and recompute them for every unit that follows.
SHORTEST_SUM = 8
# A minimax fit of tanh's relative error up to TANH_RANGE, with the highest power first.
TANH_RANGE = 8.0
TANH_NUMERATOR = (1.52924464e-8, 2.1939115e-5, 3.57431266e-3, 0.134467945, 1.0)
TANH_DENOMINATOR = (8.54768871e-7, 3.41571751e-4, 2.61748023e-2, 0.467801243, 1.0)


def _mm(left: Tensor, right: Tensor) -> Any:
    rows, inner = left.shape
    columns = right.shape[1]
    # Each form is used only where its inner loop runs along contiguous memory.
    if left.dtype == torch.float32 and rows * inner * columns <= TINY_PRODUCT:
        if min(rows, columns) <= MAX_THIN_SIDE and inner >= SHORTEST_SUM and left.stride(1) == right.stride(0) == 1:
            return (left[:, None] * right.t()).sum(-1)
        if min(rows, inner) <= MAX_THIN_SIDE and right.stride(1) == 1:
            return (left[:, :, None] * right).sum(1)
    return NotImplemented


def _with_bias(multiply: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Any]:
    """Add the bias after the product, where it fuses with the activation. BLAS would first copy it into every row."""

    def multiply_and_add(bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
        return NotImplemented if factors else multiply(left, right) + bias

    return multiply_and_add


def _tanh(x: Tensor) -> Any:
    """Approximate tanh as x P(x²) / Q(x²), which is several times faster than torch's and within 4e-7 of it."""
    if x.dtype != torch.float32:
        return NotImplemented
    x = x.clamp(-TANH_RANGE, TANH_RANGE)
    square = x * x

    def polynomial(coefficients: tuple[float, ...]) -> Tensor:
        terms = [torch.full_like(x, coefficient) for coefficient in coefficients]
        return reduce(lambda total, term: inductor_prims.fma(total, square, term), terms)

    return (x * polynomial(TANH_NUMERATOR) / polynomial(TANH_DENOMINATOR)).clamp(-1, 1)


def _sort(x: Tensor, dim: int = -1, descending: bool = False) -> Any:
    """Sort short rows by comparing all pairs. That vectorises, and unlike torch's sort, it can be linked."""
    length = x.shape[dim] if x.dim() else 0
    if descending or dim not in (-1, x.dim() - 1) or not 0 < length <= LONGEST_SORT or x.dtype != torch.float32:
        return NotImplemented
    place = torch.arange(length)
    key = torch.where(x.isnan(), torch.inf, x)  # so that every entry gets a rank of its own
    other, this = key[..., :, None], key[..., None, :]
    rank = ((other < this) | ((other == this) & (place[:, None] < place))).float().sum(-2)
    goes_to = rank[..., :, None] == place.float()
    return torch.where(goes_to, x[..., None], 0).sum(-2), (goes_to * place[:, None]).sum(-2)


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    aten.mm.default: _mm,
    aten.addmm.default: _with_bias(torch.mm),
    aten.baddbmm.default: _with_bias(torch.bmm),
    aten.tanh.default: _tanh,
    aten.sort.default: _sort,
}
