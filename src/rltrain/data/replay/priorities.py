"""Samples in proportion to priority (Schaul et al. 2016)."""

from typing import Any

import torch
from torch import Tensor

from rltrain.runtime.transfers import send

# A wide tree is a few vector operations deep: four levels hold a million entries.
FAN_OUT = 32
MIN_PRIORITY = 1e-6


class SumTree:
    """`levels[0]` holds the priorities, and each entry of a higher level the sum of a row of the one below."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.levels: list[Tensor] = []
        while not self.levels or capacity > 1:
            capacity = -(-capacity // FAN_OUT)
            self.levels.append(torch.zeros(capacity, FAN_OUT, device=device))

    def __getitem__(self, index: Tensor) -> Tensor:
        return self.levels[0].view(-1)[index]

    def __setitem__(self, index: Tensor, priority: Tensor) -> None:
        """Set priorities. An index that appears twice gets the larger one, whatever the order."""
        index = send(index, self.levels[0].device)
        self.levels[0].view(-1).scatter_reduce_(0, index, priority.expand(index.shape), "amax", include_self=False)
        for below, level in zip(self.levels, self.levels[1:]):
            # Sums are taken afresh, never adjusted, so rounding cannot build up.
            index = index // FAN_OUT
            level.view(-1)[index] = below.index_select(0, index).sum(1)

    def sample(self, uniform: Tensor) -> Tensor:
        """Sample one index per number in `uniform`, from equal slices of the total. Priority 0 is never sampled."""
        count = len(uniform)
        mass = ((torch.arange(count, device=uniform.device) + uniform) / count * self.levels[-1].sum())[:, None]
        index = torch.zeros(count, dtype=torch.int64, device=uniform.device)
        for level in reversed(self.levels):
            row = level.index_select(0, index)
            ends = row.cumsum(1)
            # Rounding may have pushed the mass outside the row.
            mass = torch.minimum(mass.clamp_(min=0), ends[:, -1:] * (1 - 2**-23))
            child = torch.searchsorted(ends, mass, right=True).clamp_(max=FAN_OUT - 1)
            mass = mass - (ends.gather(1, child) - row.gather(1, child))
            index = index * FAN_OUT + child[:, 0]
        return index


class Priorities:
    """P(i) ∝ (|δᵢ| + ε)^α. A new step gets the highest priority so far."""

    def __init__(self, capacity: int, alpha: float, device: torch.device) -> None:
        self.tree = SumTree(capacity, device)
        self.alpha = alpha
        self.highest = torch.ones((), device=device)

    def admit(self, indices: Tensor) -> None:
        self.tree[indices] = self.highest

    def exclude(self, indices: Tensor) -> None:
        self.tree[indices] = torch.zeros_like(self.highest)

    def keep_only(self, indices: Tensor, is_kept: Tensor) -> None:
        """Exclude the `indices` where `is_kept` is false. Selecting them first would force a device sync."""
        indices = send(indices, is_kept.device)
        self.tree[indices] = self.tree[indices] * is_kept

    def update(self, indices: Tensor, error: Tensor) -> None:
        """Set the priorities at `indices` from their errors. Both are [batch]."""
        # A NaN loss is reported by name elsewhere; here it must not break the tree first.
        priority = (error.to(self.highest.device).nan_to_num(0, 0, 0).abs() + MIN_PRIORITY) ** self.alpha
        self.tree[indices] = priority
        self.highest = torch.maximum(self.highest, priority.max())

    def reset_highest(self) -> None:
        """Lower the priority that new steps get to the highest one in the tree."""
        self.highest = self.tree.levels[0].max()

    def importance_weights(self, indices: Tensor, beta: Tensor | float, device: torch.device) -> Tensor:
        """Return (N·P)^−β, scaled so that the batch's largest weight is 1."""
        priority = send(self.tree[indices], device)
        return (priority.min() / priority) ** beta

    def state(self) -> dict[str, Any]:
        return {"levels": tuple(self.tree.levels), "highest": self.highest}
