"""Layers and recurrent cores, against torch's own."""

import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close

from rltrain.networks.encoders import PlainCNN
from rltrain.networks.layers import Conv, Linear, NoisyLinear
from rltrain.networks.recurrent import RecurrentCore
from rltrain.networks.settings import MemorySettings


def test_copies_of_a_layer_are_separate_layers():
    layer, x = Linear(3, 2, copies=4), torch.randn(5, 6, 4, 3)
    assert_close(layer(x)[:, :, 2], x[:, :, 2] @ layer.weight[2].T + layer.bias[2])


def test_noisy_layer_is_factorised():
    layer, x = NoisyLinear(4, 2, sigma=0.5), torch.randn(3, 4)
    before, after = tensor([2.0, -3, 1, 0]), tensor([-1.0, 2])
    weight = layer.weight[0] + 0.25 * after[:, None] * before
    assert_close(layer(x, tensor([4.0, -9, 1, 0, -1, 4])), x @ weight.T + layer.bias[0] + 0.25 * after)


@pytest.mark.parametrize(("cell", "torchs"), [("gru", nn.GRU), ("lstm", nn.LSTM)])
def test_the_recurrent_core_equals_torchs(cell, torchs):
    ours = RecurrentCore(3, MemorySettings(cell=cell, size=4, action_embedding=0, sequence_length=1, burn_in=0), 1)
    theirs, x = torchs(3, 4), torch.randn(6, 2, 3)
    for parameter, source in zip(ours.parameters(), ("weight_ih", "bias_ih", "weight_hh", "bias_hh")):
        parameter.data[0] = getattr(theirs, f"{source}_l0")
    assert_close(ours(x, torch.zeros(2, ours.state_size), None)[..., :4], theirs(x)[0])


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("dtype", "kernel", "stride"), [(torch.uint8, 8, 4), (torch.float32, 8, 4), (torch.float32, 4, 2)]
)
def test_a_strided_convolution_and_its_gradient_equal_torchs(dtype, kernel, stride, layout, copies):
    layer = Conv(3, 5, kernel, stride, copies, 1.0)
    images = torch.randint(256, (2, 3 * copies, 21, 18)).to(dtype, memory_format=layout)
    found = layer(images, scale=1 / 255)
    expected = torch.conv2d(images / 255, layer.weight.flatten(0, 1), layer.bias.flatten(), stride, groups=copies)
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(each.square().mean(), layer.weight) for each in (found, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("side", "small", "size"), [(36, False, 64), (84, False, 64 * 7 * 7), (7, True, 32 * 3 * 3), (4, True, 32 * 4 * 4)]
)
def test_only_the_small_cnn_pads_and_only_a_tiny_grid(side, small, size):
    cnn = PlainCNN((3, side, side), copies=1, gain=None, small=small)
    assert cnn.size == size == cnn(torch.zeros(1, 3, side, side), 1.0).numel()
