"""The user's encoder that a stored run names. What it computes is as frozen as the run."""

import torch
from torch import nn


class Encoder(nn.Module):
    """Has a buffer, a frozen weight and a tied one, none of which has optimiser moments of its own."""

    def __init__(self, shapes):
        super().__init__()
        self.register_buffer("offset", torch.linspace(-1, 1, 3))
        self.frozen = nn.Linear(shapes["vector"][0] + shapes["image0"][0], 3).requires_grad_(False)
        self.first = nn.Linear(3, 3)
        self.second = nn.Linear(3, 3)
        self.second.weight = self.first.weight

    def forward(self, inputs):
        features = torch.cat([inputs["vector"], inputs["image0"].mean((2, 3))], dim=1)
        return self.second(self.first(self.frozen(features) + self.offset).tanh())
