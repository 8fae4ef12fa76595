"""Adam and RMSprop over one flat vector of parameters."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from rltrain.maths.trees import Tensors

BETAS = (0.9, 0.999)
RMSPROP_DECAY = 0.99
# The moments of a dead unit decay into denormal numbers, on which CPUs are many times slower.
NEGLIGIBLE = 1e-30


class Optimizer:
    """Makes the parameters views of `weights` [copies, size], so that a step is a few operations in all.

    With several `copies`, every parameter's first axis is the copy, and each copy's gradient is clipped on its own.
    `rate_factors` gives some parameters a multiple of the learning rate `lr`, which is changed in place.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: Tensor,
        kind: Literal["adam", "rmsprop"] = "adam",
        eps: float = 1e-8,
        max_grad_norm: float | None = None,
        copies: int = 1,
        rate_factors: Mapping[Tensor, float] | None = None,
    ) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.lr, self.kind, self.eps, self.max_grad_norm, self.copies = lr, kind, eps, max_grad_norm, copies
        self.weights = self.flatten([parameter.detach() for parameter in self.parameters])
        sizes = [parameter.numel() // copies for parameter in self.parameters]
        for parameter, part in zip(self.parameters, self.weights.split(sizes, dim=1)):
            parameter.data = part.view(parameter.shape)
        self.factors: Tensor | None = None
        if rate_factors:
            self.factors = self.flatten([torch.full_like(each, rate_factors.get(each, 1)) for each in self.parameters])
        self.state: Tensors = {"square": torch.zeros_like(self.weights), "lr": lr}
        if kind == "adam":
            # Adam's bias corrections, 1 − βᵗ. A compiled power would be worked out anew for every weight.
            self.state |= {name: self.weights.new_zeros(()) for name in ("mean_bias", "square_bias")}
            self.state["mean"] = torch.zeros_like(self.weights)

    def flatten(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([tensor.reshape(self.copies, -1) for tensor in tensors], dim=1)

    def step(self, gradient: Tensor) -> Tensor:
        """Clip and apply a flat gradient. Returns its norm before clipping."""
        norm = torch.linalg.vector_norm(gradient, dim=1, keepdim=True)
        if self.max_grad_norm is not None:
            gradient = gradient * (self.max_grad_norm / (norm + 1e-6)).clamp(max=1)
        square = self.state["square"]
        if self.kind == "adam":
            mean_bias = self.state["mean_bias"].mul_(BETAS[0]).add_(1 - BETAS[0])
            square_bias = self.state["square_bias"].mul_(BETAS[1]).add_(1 - BETAS[1])
            mean = self.state["mean"].lerp(gradient, 1 - BETAS[0])
            self.state["mean"].copy_(nn.functional.hardshrink(mean, NEGLIGIBLE))
            square.lerp_(gradient * gradient, 1 - BETAS[1]).clamp_(min=NEGLIGIBLE)
            direction = mean / ((square / square_bias).sqrt() + self.eps)
            rate = self.lr / mean_bias
        else:
            square.lerp_(gradient * gradient, 1 - RMSPROP_DECAY).clamp_(min=NEGLIGIBLE)
            direction, rate = gradient / (square.sqrt() + self.eps), self.lr
        self.weights.sub_(direction * (rate if self.factors is None else rate * self.factors))
        return norm.mean()
