"""Networks that value actions."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from rltrain.learning.trees import Tensors
from rltrain.networks.factory import Networks
from rltrain.networks.layers import Linear, NoisyLinear


class QNetwork(nn.Module):
    """Gives [..., actions, atoms]: each action's value if there is one atom, else the logits of its distribution."""

    def __init__(self, networks: Networks, atoms: int, dueling: bool, noisy_sigma: float | None) -> None:
        super().__init__()
        self.encoder, self.nonlinearity = networks.encoder(), networks.nonlinearity()
        self.atoms, self.dueling = atoms, dueling
        widths = [self.encoder.size, *networks.hidden, (networks.spaces.action_shape[1] + dueling) * atoms]
        pairs = list(pairwise(widths))
        self.layers = nn.ModuleList(NoisyLinear(*pair, noisy_sigma) if noisy_sigma else Linear(*pair) for pair in pairs)
        self.noise_sizes = [sum(pair) for pair in pairs] if noisy_sigma else []

    def forward(self, observation: Tensors, noise: Tensor | None = None) -> Tensor:
        x = self.encoder(observation)
        parts = noise.split(self.noise_sizes, dim=-1) if noise is not None and self.noise_sizes else None
        for index, layer in enumerate(self.layers):
            x = self.nonlinearity(x) if index else x
            x = layer(x, parts[index]) if parts else layer(x)
        x = x.unflatten(-1, (-1, self.atoms))
        if not self.dueling:
            return x
        # Wang et al. 2016: Q = V + A − the mean of A over actions.
        value, advantage = x[..., :1, :], x[..., 1:, :]
        return value + advantage - advantage.mean(-2, keepdim=True)


class Critics(nn.Module):
    """`count` Q-functions, run as one batched call over one encoder.

    The actor reads the encoder's features too, but only the critics train it (Yarats et al. 2021).
    """

    def __init__(self, networks: Networks, count: int) -> None:
        super().__init__()
        spaces, self.count = networks.spaces, count
        self.encoder = networks.encoder()
        if spaces.continuous:
            self.mlp = networks.mlp(self.encoder.size + spaces.action_size, 1, count)
        else:
            self.mlp = networks.mlp(self.encoder.size, spaces.action_shape[1], count)

    def forward(self, features: Tensor, action: Tensor | None = None) -> Tensor:
        """[batch, count] for a continuous `action`; without one, [batch, count, actions]."""
        inputs = features if action is None else torch.cat([features, action], dim=-1)
        values = self.mlp(inputs[:, None].expand(-1, self.count, -1))
        return values if action is None else values.squeeze(-1)
