"""A stream of random tensors."""

from typing import Any

import torch
from torch import Tensor

from rltrain.runtime.transfers import HOST, send


def device_generator(device: torch.device) -> torch.Generator | None:
    """Return a generator on a CUDA device. Return None for other devices, whose numbers are drawn on the CPU."""
    return torch.Generator(device) if device.type == "cuda" else None


class Random:
    """A seeded stream that draws on the run's device. The same seed gives different numbers on a GPU and a CPU."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.device = device
        self.on_host = torch.Generator("cpu").manual_seed(seed)
        self.on_device = device_generator(device)
        if self.on_device:
            self.on_device.manual_seed(seed)

    def _draw(self, function: Any, *arguments: Any, device: torch.device | None = None) -> Tensor:
        """The numbers do not depend on the `device` that they are wanted on, such as that of a replay buffer."""
        device = device or self.device
        if self.on_device:
            return function(*arguments, generator=self.on_device, device=self.device).to(device)
        drawn = function(*arguments, generator=self.on_host, device=HOST)
        return drawn if device == HOST else send(drawn, device)

    def normal(self, *shape: int) -> Tensor:
        """Draw standard normal numbers."""
        return self._draw(torch.randn, shape)

    def uniform(self, *shape: int, device: torch.device | None = None) -> Tensor:
        """Draw numbers in [0, 1), on the run's device unless another is named."""
        return self._draw(torch.rand, shape, device=device)

    def gumbel(self, *shape: int) -> Tensor:
        return -(-self.uniform(*shape).clamp_min(1e-20).log()).log()

    def integers(self, low: int, high: int, *shape: int, device: torch.device | None = None) -> Tensor:
        """Draw integers from `low` up to, but not including, `high`."""
        return self._draw(torch.randint, low, high, shape, device=device)

    def permutation(self, count: int) -> Tensor:
        return self._draw(torch.randperm, count)

    def minibatches(self, count: int, size: int) -> tuple[Tensor, ...]:
        """Shuffle `count` indices into batches of equal size. A short last batch is padded from the first."""
        size = min(size, count)
        order = self.permutation(count)
        filling = order[: -count % size]
        return torch.cat([order, filling]).split(size)

    def save(self) -> dict[str, Any]:
        return {"random": self.on_host.get_state(), "device_random": self.on_device and self.on_device.get_state()}

    def load(self, saved: dict[str, Any]) -> None:
        """Restore the stream. One that began on the CPU continues there, even if the run has moved to a GPU."""
        self.on_host.set_state(saved["random"])
        if saved.get("device_random") is None:
            self.on_device = None
        elif self.on_device:
            self.on_device.set_state(saved["device_random"])
