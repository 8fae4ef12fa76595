"""An encoder of learned Fourier features (Li and Pathak 2021), which help a small network to fit sharp functions.

rltrain algo=sac env=Pendulum network=fourier:FourierFeatures network.kwargs.frequencies=32
"""

import math

import torch
from torch import nn


class FourierFeatures(nn.Module):
    """[sin 2πBx, cos 2πBx, x], where B starts out normal with a spread of `scale`."""

    def __init__(self, shapes, frequencies=32, scale=0.1):
        super().__init__()
        (size,) = shapes["vector"]
        self.basis = nn.Parameter(scale * torch.randn(size, frequencies))

    def forward(self, inputs):
        vector = inputs["vector"]
        angles = 2 * math.pi * vector @ self.basis
        return torch.cat([angles.sin(), angles.cos(), vector], dim=-1)
