"""Action values with a branch for each dimension of a discrete action (Tavakoli et al. 2018).

An action's value is the mean of its branches' values, Q(s, a) = meanᵢ Qᵢ(s, aᵢ), as in Seyde et al. 2023.
So the best action takes the best option of every branch, and no combination is ever enumerated.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rltrain.maths.distributions import mask_out, one_hot


class Branches(NamedTuple):
    """Values are [..., branches × options], masks [..., branches, options] and actions [..., branches].

    A Discrete space has one branch. A branch with fewer options than the widest has the rest masked.
    """

    size: int
    options: int

    @property
    def noise_size(self) -> int:
        return self.size * (1 + self.options)

    def mean(self, values: Tensor, dim: int) -> Tensor:
        """Average over the branches, which lie along `dim`."""
        return values.squeeze(dim) if self.size == 1 else values.mean(dim)

    def _allowed_values(self, values: Tensor, allowed: Tensor | None) -> Tensor:
        return mask_out(values.unflatten(-1, (self.size, self.options)), allowed)

    def greedy(self, values: Tensor, allowed: Tensor | None) -> Tensor:
        """Return the allowed action with the highest value."""
        return self._allowed_values(values, allowed).argmax(-1)

    def best_value(self, values: Tensor, allowed: Tensor | None) -> Tensor:
        """Return the value [...] of the greedy action."""
        return self.mean(self._allowed_values(values, allowed).amax(-1), -1)

    def epsilon_greedy(self, values: Tensor, allowed: Tensor | None, epsilon: Tensor, normal: Tensor | None) -> Tensor:
        """Let each branch choose greedily, or with probability ε at random.

        `normal` is [..., noise_size]. It first decides whether each branch explores, and then which option it takes.
        """
        if normal is None:
            return self.greedy(values, allowed)
        explores = torch.special.ndtr(normal[..., : self.size]) < epsilon
        return torch.where(explores, self.greedy(normal[..., self.size :], allowed), self.greedy(values, allowed))

    def select(self, output: Tensor, action: Tensor) -> Tensor:
        """Select each branch's output for `action`: [..., branches × options, atoms] gives [..., branches, atoms]."""
        return (output.unflatten(-2, (self.size, self.options)) * one_hot(action, self.options)[..., None]).sum(-2)
