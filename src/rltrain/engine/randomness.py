"""A stream of random tensors."""

import torch
from torch import Tensor


class Random:
    """Draws on the CPU and then moves, so that a stream and its saved state are the same on every device."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.generator = torch.Generator("cpu").manual_seed(seed)
        self.device = device

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device="cpu").to(self.device)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device="cpu").to(self.device)

    def gumbel(self, *shape: int) -> Tensor:
        return -(-self.uniform(*shape).clamp_min(1e-20).log()).log()

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator, device="cpu").to(self.device)

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator, device="cpu").to(self.device)

    def minibatches(self, count: int, size: int) -> tuple[Tensor, ...]:
        """Shuffled indices, in batches of one size: a short last batch is filled up from the first."""
        size = min(size, count)
        order = self.permutation(count)
        filling = order[: -count % size]
        return torch.cat([order, filling]).split(size)
