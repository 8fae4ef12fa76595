"""Action distributions. They are named tuples, so that they can be stored and indexed with the rest of a batch.

An action is a vector [..., size], and every quantity is summed over it, to [...].
Noise comes in as an argument; None gives the mode.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
# The logit of a masked action is finite, so that p · log p is 0 for it.
IMPOSSIBLE = -1e9

_NODES, _WEIGHTS = (values.tolist() for values in np.polynomial.hermite_e.hermegauss(7))


def mask_out(values: Tensor, allowed: Tensor | None) -> Tensor:
    return values if allowed is None else torch.where(allowed, values, IMPOSSIBLE)


def log_tanh_slope(x: Tensor) -> Tensor:
    """Return log(1 − tanh² x), in a form that stays finite for large x."""
    return 2 * (math.log(2) - x - F.softplus(-2 * x))


class Categorical(NamedTuple):
    """Independent choices: `log_probs` is [..., choices, options]."""

    log_probs: Tensor

    @classmethod
    def from_logits(cls, logits: Tensor, allowed: Tensor | None) -> "Categorical":
        return cls(mask_out(logits, allowed).log_softmax(-1))

    @property
    def size(self) -> int:
        return self.log_probs.shape[-2]

    def sample(self, gumbel: Tensor | None) -> Tensor:
        return (self.log_probs if gumbel is None else self.log_probs + gumbel).argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        return (self.log_probs * one_hot(action, self.log_probs.shape[-1])).sum((-2, -1))

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum((-2, -1))

    def kl(self, other: "Categorical") -> Tensor:
        """Return KL(self ‖ other)."""
        return (self.log_probs.exp() * (self.log_probs - other.log_probs)).sum((-2, -1))


def epsilon_greedy_distribution(action: Tensor, allowed: Tensor | None, options: int, epsilon: Tensor) -> Categorical:
    """Return (1 − ε) on the greedy `action` [..., choices], and ε shared among the allowed options."""
    chosen = one_hot(action, options)
    uniform = Categorical.from_logits(torch.zeros_like(chosen), allowed).log_probs.exp()
    return Categorical(((1 - epsilon) * chosen + epsilon * uniform).log().clamp(min=IMPOSSIBLE))


class Gaussian(NamedTuple):
    """A diagonal Gaussian. `used` is false on the dimensions that only pad an agent's action."""

    mean: Tensor
    log_std: Tensor
    used: Tensor | None = None

    @property
    def size(self) -> int:
        return self.mean.shape[-1]

    def total(self, per_dimension: Tensor) -> Tensor:
        return (per_dimension if self.used is None else per_dimension * self.used).sum(-1)

    def sample(self, normal: Tensor | None) -> Tensor:
        action = self.mean if normal is None else self.mean + self.log_std.exp() * normal
        return action if self.used is None else action * self.used

    def log_prob(self, action: Tensor) -> Tensor:
        return self.total(-0.5 * ((action - self.mean) * (-self.log_std).exp()) ** 2 - self.log_std - HALF_LOG_2PI)

    def entropy(self) -> Tensor:
        return self.total(self.log_std + HALF_LOG_2PI + 0.5)

    def kl(self, other: "Gaussian") -> Tensor:
        """Return KL(self ‖ other)."""
        log_ratio = self.log_std - other.log_std
        shift = (self.mean - other.mean) * (-other.log_std).exp()
        return self.total(0.5 * ((2 * log_ratio).exp() + shift**2 - 1) - log_ratio)


class TanhGaussian(Gaussian):
    """The distribution of tanh(u) for a Gaussian u.

    `sample` returns u and `log_prob` takes u, since u cannot be recovered once tanh saturates.
    """

    def log_prob(self, action: Tensor) -> Tensor:
        return super().log_prob(action) - self.total(log_tanh_slope(action))

    def entropy(self) -> Tensor:
        """Return H(u) + E log(1 − tanh² u), with the expectation taken by Gauss-Hermite quadrature."""
        std = self.log_std.exp()
        terms = [weight * log_tanh_slope(self.mean + std * node) for node, weight in zip(_NODES, _WEIGHTS)]
        return super().entropy() + self.total(torch.stack(terms).sum(0)) / sum(_WEIGHTS)


class Joint(NamedTuple):
    """Independent distributions, one for each part of an action. The action vector concatenates the parts."""

    parts: tuple[Categorical | Gaussian, ...]

    def log_prob(self, action: Tensor) -> Tensor:
        pieces = action.split([part.size for part in self.parts], dim=-1)
        return _sum(part.log_prob(piece) for part, piece in zip(self.parts, pieces))

    def entropy(self) -> Tensor:
        return _sum(part.entropy() for part in self.parts)

    def kl(self, other: Any) -> Tensor:
        """Return KL(self ‖ other)."""
        return _sum(part.kl(others) for part, others in zip(self.parts, other.parts))


Distribution = Categorical | Gaussian | Joint


def gaussians(distribution: Distribution) -> list[Gaussian]:
    """Return the distributions of the continuous action parts."""
    parts = distribution.parts if isinstance(distribution, Joint) else (distribution,)
    return [part for part in parts if isinstance(part, Gaussian)]


def _sum(terms: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(terms)).sum(0)


def one_hot(index: Tensor, count: int) -> Tensor:
    """Encode [...] as [..., count]. Unlike torch's own, this needs no device sync, and no scatter in its gradient."""
    return (index[..., None] == torch.arange(count, device=index.device)).float()
