"""Target networks: frozen copies that follow the trained ones."""

import copy
from typing import Literal, TypeVar

import torch
from torch import Tensor, nn

Network = TypeVar("Network", bound=nn.Module)


def frozen_copy(network: Network) -> Network:
    return copy.deepcopy(network).requires_grad_(False)


def copy_weights(target: nn.Module, source: nn.Module) -> None:
    """Copy the weights in place, so that compiled graphs see the change."""
    for target_tensor, source_tensor in zip(target.state_dict().values(), source.state_dict().values(), strict=True):
        target_tensor.copy_(source_tensor)


class Targets:
    def __init__(self) -> None:
        # Each pair holds a target network's tensor and the online network's.
        self.averaged: list[tuple[Tensor, Tensor]] = []
        self.copied: list[tuple[Tensor, Tensor]] = []

    def add(self, network: Network, buffers: Literal["copy", "average"] = "copy") -> Network:
        """Return a frozen copy, which `update` moves toward `network`.

        `buffers` says whether running statistics are copied, or averaged like the weights. Counts are always copied.
        """
        target = frozen_copy(network)
        self.averaged += zip(target.parameters(), network.parameters())
        for pair in zip(target.buffers(), network.buffers()):
            is_averaged = buffers == "average" and pair[0].is_floating_point()
            (self.averaged if is_averaged else self.copied).append(pair)
        return target

    def update(self, tau: float) -> None:
        """Move each target toward its online network: θ′ ← θ′ + τ(θ − θ′)."""
        target, online = zip(*self.averaged)
        torch._foreach_lerp_(target, online, tau)
        for target_buffer, online_buffer in self.copied:
            target_buffer.copy_(online_buffer)
