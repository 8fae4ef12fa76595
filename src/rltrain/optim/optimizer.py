"""Adam, rectified Adam and RMSprop over one flat vector of parameters."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from rltrain.maths.trees import Tensors

ADAM_BETAS = (0.9, 0.999)
RMSPROP_ALPHA = 0.99
# The moments of a dead unit decay into denormal numbers, on which CPUs are many times slower.
NEGLIGIBLE = 1e-30


class SeparateClip(NamedTuple):
    """These parameters' gradient is clipped by its own norm, and does not count toward the others'."""

    parameters: Collection[Tensor]
    max_grad_norm: float


class Optimizer:
    """Makes the parameters views of `weights` [copies, size], so that a step is a few operations in all.

    With several `copies`, every parameter's first axis is the copy, and each copy's gradient is clipped on its own.
    `rate_factors` gives some parameters a multiple of the learning rate `lr`, which is changed in place.
    """

    has_options = True  # a checkpoint saves the plain attributes that a user's code may set, such as max_grad_norm

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: Tensor,
        kind: Literal["adam", "radam", "rmsprop"] = "adam",
        eps: float = 1e-8,
        max_grad_norm: float | None = None,
        copies: int = 1,
        rate_factors: Mapping[Tensor, float] | None = None,
        betas: Sequence[float] = ADAM_BETAS,
        rmsprop_alpha: float = RMSPROP_ALPHA,
        separate_clip: SeparateClip | None = None,
    ) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.lr = lr
        self.kind = kind
        self.eps = eps
        self.max_grad_norm = max_grad_norm
        self.copies = copies
        self.betas = betas
        self.rmsprop_alpha = rmsprop_alpha
        self.separate_clip = separate_clip
        self.weights = self.flatten([parameter.detach() for parameter in self.parameters])
        for parameter, view in zip(self.parameters, self.unflatten(self.weights)):
            parameter.data = view
        self.factors = self._for_each_weight(rate_factors, default=1) if rate_factors else None
        if separate_clip:
            self.is_separate = self._for_each_weight(dict.fromkeys(separate_clip.parameters, 1), default=0)
        self.moments: Tensors = {"square": torch.zeros_like(self.weights)}
        self.scalars: Tensors = {"lr": lr}
        if kind != "rmsprop":
            self.moments["mean"] = torch.zeros_like(self.weights)
            # Adam's bias corrections, 1 − βᵗ. A compiled power would be worked out anew for every weight.
            self.scalars |= {name: self.weights.new_zeros(()) for name in ("mean_bias", "square_bias")}
        if kind == "radam":
            self.scalars["steps"] = self.weights.new_zeros((), dtype=torch.int64)

    def flatten(self, tensors: Sequence[Tensor]) -> Tensor:
        """One tensor for each parameter, to [copies, size]."""
        return torch.cat([tensor.reshape(self.copies, -1) for tensor in tensors], dim=1)

    def unflatten(self, flat: Tensor) -> list[Tensor]:
        """[copies, size] to one view for each parameter."""
        pieces = flat.split([parameter.numel() // self.copies for parameter in self.parameters], dim=1)
        return [piece.view(parameter.shape) for parameter, piece in zip(self.parameters, pieces)]

    def _for_each_weight(self, by_parameter: Mapping[Tensor, float], default: float) -> Tensor:
        """[copies, size]"""
        return self.flatten([torch.full_like(each, by_parameter.get(each, default)) for each in self.parameters])

    def state_by_name(self, names: Mapping[Tensor, str]) -> dict[str, Any]:
        """Views of its state. Moments go by their parameter's name, so the order of the parameters may change."""
        own = [names[parameter] for parameter in self.parameters]
        return self.scalars | {kind: dict(zip(own, self.unflatten(flat))) for kind, flat in self.moments.items()}

    def step(self, gradient: Tensor) -> Tensor:
        """Clip and apply a gradient [copies, size]. Returns its norm before clipping."""
        norm = _norm(gradient)
        if self.separate_clip:
            separate = gradient * self.is_separate
            rest = gradient - separate
            separate = _clip(separate, _norm(separate), self.separate_clip.max_grad_norm)
            gradient = separate + _clip(rest, _norm(rest), self.max_grad_norm)
        else:
            gradient = _clip(gradient, norm, self.max_grad_norm)
        square = self.moments["square"]
        if self.kind != "rmsprop":
            beta1, beta2 = self.betas
            mean_bias = self.scalars["mean_bias"].mul_(beta1).add_(1 - beta1)
            square_bias = self.scalars["square_bias"].mul_(beta2).add_(1 - beta2)
            mean = self.moments["mean"].lerp(gradient, 1 - beta1)
            self.moments["mean"].copy_(nn.functional.hardshrink(mean, NEGLIGIBLE))
            square.lerp_(gradient * gradient, 1 - beta2).clamp_(min=NEGLIGIBLE)
            direction = mean / ((square / square_bias).sqrt() + self.eps)
            if self.kind == "radam":
                direction = self._rectify(direction, mean)
            rate = self.lr / mean_bias
        else:
            square.lerp_(gradient * gradient, 1 - self.rmsprop_alpha).clamp_(min=NEGLIGIBLE)
            direction = gradient / (square.sqrt() + self.eps)
            rate = self.lr
        self.weights.sub_(direction * (rate if self.factors is None else rate * self.factors))
        return norm.mean()

    def _rectify(self, direction: Tensor, mean: Tensor) -> Tensor:
        """RAdam (Liu et al. 2020): momentum alone while few squares have been seen, then Adam, eased in."""
        beta2 = self.betas[1]
        steps = self.scalars["steps"].add_(1)
        square_bias = self.scalars["square_bias"]
        limit = 2 / (1 - beta2) - 1
        length = limit - 2 * steps * (1 - square_bias) / square_bias
        factor = ((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)).sqrt()
        # The length stays below the count of steps, but at the fifth by less than rounding moves it.
        return torch.where((length > 5) & (steps > 5), factor * direction, mean)


def _norm(gradient: Tensor) -> Tensor:
    """[copies, size] to [copies, 1]."""
    return torch.linalg.vector_norm(gradient, dim=1, keepdim=True)


def _clip(gradient: Tensor, norm: Tensor, max_norm: float | None) -> Tensor:
    return gradient if max_norm is None else gradient * (max_norm / (norm + 1e-6)).clamp(max=1)
