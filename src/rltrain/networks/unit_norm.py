"""FlashSAC's networks: residual blocks with batch norm, whose weights are kept at a fixed norm."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rltrain.errors import InputError
from rltrain.networks.layers import Linear, Nonlinearity

MOMENTUM = 0.01
BATCH_NORM_EPSILON = 1e-5
RMS_NORM_EPSILON = 1e-6
EXPANSION = 4


class BatchNorm(nn.Module):
    """Normalises [batch, copies, size], or [batch, size] for one copy."""

    mean: Tensor
    variance: Tensor

    def __init__(self, size: int, copies: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(copies, size))
        self.bias = nn.Parameter(torch.zeros(copies, size))
        self.register_buffer("mean", torch.zeros(copies, size))
        self.register_buffer("variance", torch.ones(copies, size))

    def forward(self, x: Tensor) -> Tensor:
        mean, variance = self.mean, self.variance
        if self.training:
            mean = x.mean(0)
            variance = ((x - mean) ** 2).mean(0)
            self.mean.lerp_(mean.detach(), MOMENTUM)
            self.variance.lerp_(variance.detach(), MOMENTUM)
        return (x - mean) * (self.weight * (variance + BATCH_NORM_EPSILON).rsqrt()) + self.bias


class _Block(nn.Module):
    """Computes x + f(BN(W₂ f(BN(W₁x)))), for the activation f."""

    def __init__(self, width: int, nonlinearity: Nonlinearity, copies: int) -> None:
        super().__init__()
        self.widen = Linear(width, EXPANSION * width, copies, gain=1.0, has_bias=False)
        self.wide_norm = BatchNorm(EXPANSION * width, copies)
        self.narrow = Linear(EXPANSION * width, width, copies, gain=1.0, has_bias=False)
        self.narrow_norm = BatchNorm(width, copies)
        self.nonlinearity = nonlinearity

    def forward(self, x: Tensor) -> Tensor:
        wide = self.nonlinearity(self.wide_norm(self.widen(x)))
        return x + self.nonlinearity(self.narrow_norm(self.narrow(wide)))


class UnitNormNetwork(nn.Module):
    """Has batch norm on the input, a linear layer, a block for each of `widths`, RMS norm, and a linear head."""

    def __init__(
        self, inputs: int, widths: Sequence[int], nonlinearity: Nonlinearity, outputs: int, copies: int
    ) -> None:
        super().__init__()
        if len(set(widths)) != 1:
            raise InputError(f"flashsac has a residual block for each hidden width, so {list(widths)} should be equal.")
        width = widths[0]
        self.input_norm = BatchNorm(inputs, copies)
        self.embedding = Linear(inputs, width, copies, gain=1.0, has_bias=False)
        self.blocks = nn.Sequential(*(_Block(width, nonlinearity, copies) for _ in widths))
        self.gain = nn.Parameter(torch.ones(copies, width))
        self.output = Linear(width, outputs, copies, gain=1.0)
        self.project()

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks(self.embedding(self.input_norm(x)))
        return self.output(x * ((x**2).mean(-1, keepdim=True) + RMS_NORM_EPSILON).rsqrt() * self.gain)

    @torch.no_grad()
    def project(self) -> None:
        """Give each row of weights the norm 1, and each norm layer's parameters the norm √size. Frozen ones stay."""
        for module in self.modules():
            if isinstance(module, Linear) and module.weight.requires_grad:
                module.weight.copy_(F.normalize(module.weight, dim=-1))
            elif isinstance(module, BatchNorm) and module.weight.requires_grad:
                _rescale_together(module.weight, module.bias)
        if self.gain.requires_grad:
            _rescale_together(self.gain)


def _rescale_together(*parameters: Tensor) -> None:
    """Scale these parameters [copies, size] so that, in each copy, their joint norm is √size."""
    norm = torch.linalg.vector_norm(torch.cat(parameters, dim=-1), dim=-1, keepdim=True)
    factor = math.sqrt(parameters[0].shape[-1]) / norm.clamp(min=1e-12)
    for parameter in parameters:
        parameter.mul_(factor)
