"""The update rules that `algo.optimizer` chooses among."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rltrain.maths.trees import Tensors
from rltrain.optim.optimizer import Optimizer
from rltrain.optim.torch_optimizer import TorchOptimizer
from rltrain.optim.weight_kinds import matrices, stacks

ADAM_BETAS = (0.9, 0.999)
ADAMW_DECAY = 0.01
# The moments of a dead unit decay into denormal numbers, on which CPUs are many times slower.
NEGLIGIBLE = 1e-30


class Adam(Optimizer):
    """Adam (Kingma and Ba 2015)."""

    def __init__(self, *arguments: Any, eps: float = 1e-8, betas: Sequence[float] = ADAM_BETAS, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.eps = eps
        self.betas = betas

    def initial_moments(self) -> Tensors:
        return {name: torch.zeros_like(self.weights) for name in ("square", "mean")}

    def initial_scalars(self) -> Tensors:
        """Keep the bias corrections 1 − βᵗ as state. A compiled power would be computed anew for every weight."""
        return {name: self.weights.new_zeros(()) for name in ("mean_bias", "square_bias")}

    def weight_change(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        beta1, beta2 = self.betas
        mean_bias = self.scalars["mean_bias"].mul_(beta1).add_(1 - beta1)
        square_bias = self.scalars["square_bias"].mul_(beta2).add_(1 - beta2)
        mean = self.moments["mean"].lerp(gradient, 1 - beta1)
        self.moments["mean"].copy_(nn.functional.hardshrink(mean, NEGLIGIBLE))
        square = self.moments["square"].lerp_(gradient * gradient, 1 - beta2).clamp_(min=NEGLIGIBLE)
        return self.direction(mean, square / square_bias), self.lr / mean_bias

    def direction(self, mean: Tensor, unbiased_square: Tensor) -> Tensor:
        return mean / (unbiased_square.sqrt() + self.eps)


class RAdam(Adam):
    """Rectified Adam (Liu et al. 2020). It uses momentum alone for the first steps, and then eases into Adam."""

    def initial_scalars(self) -> Tensors:
        return super().initial_scalars() | {"steps": self.weights.new_zeros((), dtype=torch.int64)}

    def direction(self, mean: Tensor, unbiased_square: Tensor) -> Tensor:
        steps = self.scalars["steps"].add_(1)
        square_bias = self.scalars["square_bias"]
        limit = 2 / (1 - self.betas[1]) - 1
        length = limit - 2 * steps * (1 - square_bias) / square_bias
        factor = ((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)).sqrt()
        # The length is always below the number of steps, but rounding can lift it above 5 at the fifth.
        return torch.where((length > 5) & (steps > 5), factor * super().direction(mean, unbiased_square), mean)


class RMSprop(Optimizer):
    """RMSprop (Tieleman and Hinton 2012)."""

    def __init__(self, *arguments: Any, eps: float = 1e-8, rmsprop_alpha: float = 0.99, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.eps = eps
        self.rmsprop_alpha = rmsprop_alpha

    def initial_moments(self) -> Tensors:
        return {"square": torch.zeros_like(self.weights)}

    def weight_change(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        square = self.moments["square"].lerp_(gradient * gradient, 1 - self.rmsprop_alpha).clamp_(min=NEGLIGIBLE)
        return gradient / (square.sqrt() + self.eps), self.lr


def build_optimizer(
    *arguments: Any,
    network: nn.Module,
    kind: str,
    kwargs: Mapping[str, Any],
    eps: float,
    betas: Sequence[float],
    rmsprop_alpha: float,
    **options: Any,
) -> Optimizer:
    """Build the rule named `kind`, with those of the options that it has. `network` holds the parameters."""
    copies = options.get("copies", 1)
    if kind == "adamw" and options.get("weight_decay") is None:
        options["weight_decay"] = ADAMW_DECAY
    if options.get("weight_decay"):
        options["decaying"] = matrices(network, copies)
    if ":" in kind:
        return TorchOptimizer(*arguments, target=kind, kwargs=kwargs, stacks=stacks(network, copies), **options)
    if kind == "rmsprop":
        return RMSprop(*arguments, eps=eps, rmsprop_alpha=rmsprop_alpha, **options)
    return {"adam": Adam, "adamw": Adam, "radam": RAdam}[kind](*arguments, eps=eps, betas=betas, **options)
