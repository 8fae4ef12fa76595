"""A loss term that keeps the means of continuous actions from drifting far beyond their bounds."""

from dataclasses import dataclass

from torch import Tensor

from rltrain.algorithms.extensions.hooks import ActorOutput
from rltrain.maths.distributions import gaussians
from rltrain.maths.trees import Tensors

# The env clips actions at ±1, so nothing pulls back a mean that lies further out.
BEYOND_CLIP = 1.1
# Far beyond this, tanh passes no gradient, and a deterministic actor is stuck at its bound.
TANH_SATURATION = 2.5


@dataclass(frozen=True)
class ActionBounds:
    """Adds the penalty c Σ (|μ| − limit)₊², summed over the continuous dimensions of an action."""

    coefficient: float
    limit: float

    def __call__(self, actor: ActorOutput) -> tuple[Tensor, Tensors]:
        first, *others = [part.total((part.mean.abs() - self.limit).relu() ** 2) for part in gaussians(actor.policy)]
        loss = actor.mean(sum(others, first))
        return self.coefficient * loss, {"loss/bounds": loss}
