"""Sampling in proportion to priority (Schaul et al. 2016)."""

import torch
from torch import Tensor

# A wide tree is a few vector operations deep: four levels hold a million entries.
FAN_OUT = 32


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
        """An index given twice gets the larger priority, whatever the order."""
        self.levels[0].view(-1).scatter_reduce_(0, index, priority.expand(index.shape), "amax", include_self=False)
        for below, level in zip(self.levels, self.levels[1:]):
            # Sums are taken afresh, never adjusted, so rounding cannot build up.
            index = index // FAN_OUT
            level.view(-1)[index] = below.index_select(0, index).sum(1)

    def sample(self, uniform: Tensor) -> Tensor:
        """One index from each of `len(uniform)` equal slices of the total. No entry of priority 0 is drawn."""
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
