"""The base of every optimiser. It keeps the parameters in one flat vector, and clips their gradient."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rltrain.maths.trees import Tensors, copy_into


class SeparateClip(NamedTuple):
    """The gradient of these parameters is clipped by its own norm, and does not count toward that of the others."""

    parameters: Collection[Tensor]
    max_grad_norm: float


class Optimizer:
    """Makes the parameters views of `weights` [copies, size], so that a whole step takes only a few operations.

    A subclass gives the update rule, through `initial_moments`, `initial_scalars` and `weight_change`.
    With several `copies`, every parameter's first axis is the copy, and each copy's gradient is clipped on its own.
    `lr` is changed in place by its schedule. `rate_factors` gives some parameters a multiple of it.
    The `decaying` parameters also lose rate × `weight_decay` of their value at each step (Loshchilov and Hutter 2019).
    """

    has_options = True  # a checkpoint saves the plain attributes that a user's code may set, such as max_grad_norm
    compiles = True  # whether `step` can be traced into a graph

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: Tensor,
        max_grad_norm: float | None = None,
        copies: int = 1,
        rate_factors: Mapping[Tensor, float] | None = None,
        separate_clip: SeparateClip | None = None,
        weight_decay: float | None = None,
        decaying: Collection[Tensor] = (),
    ) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.lr = lr
        self.max_grad_norm = max_grad_norm
        self.copies = copies
        self.separate_clip = separate_clip
        self.weights = self.flatten([parameter.detach() for parameter in self.parameters])
        for parameter, view in zip(self.parameters, self.unflatten(self.weights)):
            parameter.data = view
        self.factors = self._for_each_weight(rate_factors, default=1) if rate_factors else None
        self.decay = None
        if weight_decay:
            decay = self._for_each_weight(dict.fromkeys(decaying, weight_decay), default=0)
            self.decay = decay if self.factors is None else decay * self.factors
        if separate_clip:
            self.is_separate = self._for_each_weight(dict.fromkeys(separate_clip.parameters, 1), default=0)
        self.moments: Tensors = {}
        self.scalars: Tensors = {"lr": lr} | self.initial_scalars()
        # These run after each step, inside its compiled graph, and may change the weights in place.
        self.after_step: list[Callable[[], None]] = []

    def initial_moments(self) -> Tensors:
        """Return the rule's state that has the shape of `weights`. It has at least one entry."""
        raise NotImplementedError

    def initial_scalars(self) -> Tensors:
        """Return the rest of the rule's state."""
        return {}

    def weight_change(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Update the rule's state in place. Return the direction to descend in, and the rate to multiply it by."""
        raise NotImplementedError

    def allocate(self) -> None:
        """Create the moments. Training calls this before any step, and a policy that only acts never does."""
        self.moments = self.initial_moments()

    def step(self, gradient: Tensor) -> Tensor:
        """Clip and apply a gradient [copies, size]. Return its norm before clipping."""
        norm = _norm(gradient)
        if self.separate_clip:
            separate = gradient * self.is_separate
            rest = gradient - separate
            separate = _clip(separate, _norm(separate), self.separate_clip.max_grad_norm)
            gradient = separate + _clip(rest, _norm(rest), self.max_grad_norm)
        else:
            gradient = _clip(gradient, norm, self.max_grad_norm)
        if self.decay is not None:
            self.weights.sub_(self.weights * (self.lr * self.decay))
        self.descend(gradient)
        for hook in self.after_step:
            hook()
        return norm.mean()

    def descend(self, gradient: Tensor) -> None:
        """Change the weights in place, given the clipped gradient."""
        direction, rate = self.weight_change(gradient)
        self.weights.sub_(direction * (rate if self.factors is None else rate * self.factors))

    def flatten(self, tensors: Sequence[Tensor]) -> Tensor:
        """Join one tensor for each parameter into [copies, size]."""
        if not tensors:  # every parameter is frozen
            return self.lr.new_zeros(self.copies, 0)
        return torch.cat([tensor.reshape(self.copies, -1) for tensor in tensors], dim=1)

    def unflatten(self, flat: Tensor) -> list[Tensor]:
        """Split [copies, size] into one view for each parameter."""
        pieces = flat.split([parameter.numel() // self.copies for parameter in self.parameters], dim=1)
        return [piece.view(parameter.shape) for parameter, piece in zip(self.parameters, pieces)]

    def _for_each_weight(self, by_parameter: Mapping[Tensor, float], default: float) -> Tensor:
        """Expand one number for each parameter to [copies, size]."""
        return self.flatten([torch.full_like(tensor, by_parameter.get(tensor, default)) for tensor in self.parameters])

    def state_by_name(self, names: Mapping[Tensor, str]) -> dict[str, Any]:
        """Return views of the state. Moments are keyed by parameter name, so the parameters may change their order."""
        ordered = [names[parameter] for parameter in self.parameters]
        return self.scalars | {kind: dict(zip(ordered, self.unflatten(flat))) for kind, flat in self.moments.items()}

    def load(self, names: Mapping[Tensor, str], saved: Mapping[str, Any]) -> None:
        """Restore a result of `state_by_name`, in place."""
        copy_into(self.state_by_name(names), saved)


def parameters_in(state: Mapping[str, Any]) -> frozenset[str]:
    """Return the names of the parameters that a result of `state_by_name` covers."""
    return frozenset(name for entry in state.values() if isinstance(entry, dict) for name in entry)


def _norm(gradient: Tensor) -> Tensor:
    """Return the norm [copies, 1] of each copy's gradient."""
    return torch.linalg.vector_norm(gradient, dim=1, keepdim=True)


def _clip(gradient: Tensor, norm: Tensor, max_norm: float | None) -> Tensor:
    return gradient if max_norm is None else gradient * (max_norm / (norm + 1e-6)).clamp(max=1)
