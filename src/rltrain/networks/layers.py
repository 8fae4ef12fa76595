"""Layers that can hold several copies of their weights and run them all in one call.

With `copies` above 1, every parameter's first axis is the copy, and inputs are [..., copies, features]. A copy is an
agent with its own weights, or one of twin critics.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"tanh": torch.tanh, "relu": F.relu, "elu": F.elu, "silu": F.silu}
HIDDEN_GAIN = math.sqrt(2)
# For a smaller batch, converting the weights to bfloat16 takes longer than the product saves.
MIN_BFLOAT16_BATCH = 32


def new_weight(copies: int, shape: Sequence[int], gain: float | None) -> nn.Parameter:
    """Create orthogonal weights with this `gain`, or else uniform ones within ±1/√fan-in. They are drawn on the CPU."""
    weight = torch.empty(copies, *shape, device="cpu")
    for copy in weight:
        if gain is None:
            nn.init.kaiming_uniform_(copy, a=math.sqrt(5))
        else:
            nn.init.orthogonal_(copy, gain)
    return nn.Parameter(weight.to(torch.get_default_device()))


class Linear(nn.Module):
    in_bfloat16 = False

    def __init__(
        self, inputs: int, outputs: int, copies: int = 1, gain: float | None = None, has_bias: bool = True
    ) -> None:
        super().__init__()
        self.copies = copies
        self.weight = new_weight(copies, (outputs, inputs), gain)
        bias = torch.zeros(copies, outputs, device="cpu")
        if gain is None:
            bias.uniform_(-(inputs**-0.5), inputs**-0.5)
        self.bias: Any = nn.Parameter(bias.to(self.weight.device)) if has_bias else None

    def forward(self, x: Tensor) -> Tensor:
        if not (self.in_bfloat16 and x.shape[:-1].numel() >= MIN_BFLOAT16_BATCH * self.copies):
            return self._product(x, self.weight, self.bias)
        product = self._product(x.bfloat16(), self.weight.bfloat16(), None).float()
        return product if self.bias is None else product + self.bias.squeeze(0)

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.copies == 1:
            return F.linear(x, weight.squeeze(0), None if bias is None else bias.squeeze(0))
        by_copy = x.reshape(-1, *x.shape[-2:]).transpose(0, 1)
        product = torch.bmm(by_copy, weight.mT) if bias is None else torch.baddbmm(bias[:, None], by_copy, weight.mT)
        return product.transpose(0, 1).reshape(*x.shape[:-1], -1)


class NoisyLinear(Linear):
    """A layer with factorised Gaussian weight noise (Fortunato et al. 2018). No `noise` gives the mean weights."""

    def __init__(self, inputs: int, outputs: int, sigma: float) -> None:
        super().__init__(inputs, outputs)
        self.inputs = inputs
        self.noise_size = inputs + outputs
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), sigma / math.sqrt(inputs)))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), sigma / math.sqrt(inputs)))

    def forward(self, x: Tensor, noise: Tensor | None = None) -> Tensor:
        if noise is None:
            return super().forward(x)
        factors = noise.sign() * noise.abs().sqrt()
        before = factors[..., : self.inputs]
        after = factors[..., self.inputs :]
        return super().forward(x) + F.linear(x * before, self.weight_sigma, self.bias_sigma) * after


class Conv(nn.Module):
    """Convolves [batch, copies × channels, height, width], which may be bytes. `kernel` is a multiple of `stride`."""

    in_bfloat16 = False

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, copies: int, gain: float | None) -> None:
        super().__init__()
        self.copies = copies
        self.stride = stride
        self.layer_norm = False
        self.weight = new_weight(copies, (outputs, inputs, kernel, kernel), gain)
        self.bias = nn.Parameter(torch.zeros(copies, outputs))

    def forward(self, x: Tensor, padding: int = 0, scale: float = 1.0) -> Tensor:
        """Convolve `x` · `scale`. The weights are scaled instead of `x`, which saves a pass over the images."""
        weight = self.weight.flatten(0, 1) * scale
        stride = self.stride
        if stride > 1 and not padding and x.is_cpu and not torch.compiler.is_exporting():
            # Folding gives the same sums over more channels with no stride, which is a fifth faster on a CPU.
            planar = x.stride(-1) == 1
            x = _fold(x, stride, self.copies, planar)
            weight = _fold(weight, stride, 1, planar)
            stride = 1
        # Channels-last convolutions are a third faster, and bytes are the cheapest thing to reorder.
        dtype = torch.bfloat16 if self.in_bfloat16 and len(x) >= MIN_BFLOAT16_BATCH else torch.float32
        x = x.contiguous(memory_format=torch.channels_last).to(dtype)
        x = F.conv2d(x, weight.to(dtype), self.bias.flatten().to(dtype), stride, padding, groups=self.copies).float()
        return F.layer_norm(x.movedim(1, -1), x.shape[1:2]).movedim(-1, 1) if self.layer_norm else x


def normalize_convolutions(network: nn.Module) -> None:
    """Add a layer norm without weights, over each pixel's channels, to every convolution of the network."""
    for module in network.modules():
        if isinstance(module, Conv):
            assert module.copies == 1
            module.layer_norm = True


def _fold(images: Tensor, side: int, copies: int, planar: bool) -> Tensor:
    """Make each block of side × side pixels one pixel. `planar` picks the channel order that copies in long runs."""
    rows = images.shape[2] // side
    columns = images.shape[3] // side
    blocks = images[..., : rows * side, : columns * side].reshape(len(images), copies, -1, rows, side, columns, side)
    if planar and side * images.element_size() == torch.int32.itemsize:
        blocks = blocks.contiguous().view(torch.int32)  # a row of a block moves as one word
    blocks = blocks.permute(0, 3, 5, 1, *((2, 4, 6) if planar else (4, 6, 2))).contiguous().flatten(3)
    return (blocks if blocks.dtype == images.dtype else blocks.view(images.dtype)).permute(0, 3, 1, 2)


class Nonlinearity(nn.Module):
    """Applies the activation, after an optional layer norm without weights."""

    def __init__(self, activation: str, layer_norm: bool) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[activation]
        self.layer_norm = layer_norm

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(F.layer_norm(x, x.shape[-1:]) if self.layer_norm else x)


class MLP(nn.Module):
    """Hidden layers, and a last linear one if there are `outputs`. `size` is the width of the result."""

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        nonlinearity: Nonlinearity,
        outputs: int | None = None,
        copies: int = 1,
        gain: float | None = None,
    ) -> None:
        super().__init__()
        widths = [inputs, *hidden]
        self.layers = nn.ModuleList(Linear(*pair, copies, gain) for pair in zip(widths, hidden))
        self.output = Linear(widths[-1], outputs, copies, gain) if outputs else None
        self.nonlinearity = nonlinearity
        self.size = outputs or widths[-1]

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = self.nonlinearity(layer(x))
        return x if self.output is None else self.output(x)
