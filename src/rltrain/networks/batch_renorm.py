"""Batch renormalisation (Ioffe 2017), and an MLP that has it before every layer."""

import torch
from torch import Tensor, nn

from rltrain.networks.factory import Networks
from rltrain.networks.layers import MLP

EPSILON = 1e-3
MAX_RATIO = 3.0
MAX_SHIFT = 5.0


class BatchRenorm(nn.Module):
    """Computes (x − μ_B)/σ_B · sg(r) + sg(d) in training mode, with r = σ_B/σ and d = (μ_B − μ)/σ, both clipped.

    For its first `warmup` batches it is plain batch normalisation: r = 1 and d = 0. In eval mode it is (x − μ)/σ.
    """

    mean: Tensor
    variance: Tensor
    batches: Tensor

    def __init__(self, size: int, copies: int, momentum: float, warmup: int) -> None:
        super().__init__()
        self.momentum = momentum
        self.warmup = warmup
        self.weight = nn.Parameter(torch.ones(copies, size))
        self.bias = nn.Parameter(torch.zeros(copies, size))
        self.register_buffer("mean", torch.zeros(copies, size))
        self.register_buffer("variance", torch.ones(copies, size))
        self.register_buffer("batches", torch.zeros((), dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        """Normalise `x`, which is [batch, copies, size], or [batch, size] for one copy."""
        std = (self.variance + EPSILON).sqrt()
        if not self.training:
            return (x - self.mean) * (self.weight / std) + self.bias
        batch_mean = x.mean(0)
        centred = x - batch_mean
        batch_variance = (centred**2).mean(0)
        batch_std = (batch_variance + EPSILON).sqrt()
        with torch.no_grad():
            is_warm = self.batches >= self.warmup
            ratio = torch.where(is_warm, (batch_std / std).clamp(1 / MAX_RATIO, MAX_RATIO), 1)
            shift = torch.where(is_warm, ((batch_mean - self.mean) / std).clamp(-MAX_SHIFT, MAX_SHIFT), 0)
            self.mean.lerp_(batch_mean, self.momentum)
            self.variance.lerp_(batch_variance, self.momentum)
            self.batches.add_(1)
        return centred * (self.weight * ratio / batch_std) + (self.weight * shift + self.bias)


class RenormalizedMLP(MLP):
    def __init__(
        self, networks: Networks, inputs: int, outputs: int, copies: int, momentum: float, warmup: int
    ) -> None:
        super().__init__(inputs, networks.hidden, networks.nonlinearity(), outputs, copies)
        self.norms = nn.ModuleList(BatchRenorm(size, copies, momentum, warmup) for size in (inputs, *networks.hidden))

    def forward(self, x: Tensor) -> Tensor:
        assert self.output is not None
        for norm, layer in zip(self.norms, self.layers):
            x = self.nonlinearity(layer(norm(x)))
        return self.output(self.norms[-1](x))
