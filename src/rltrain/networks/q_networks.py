"""Networks that estimate action values."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

from rltrain.maths.branches import Branches
from rltrain.maths.distributions import one_hot
from rltrain.maths.trees import Tensors
from rltrain.networks.factory import Networks
from rltrain.networks.layers import MLP, Linear, NoisyLinear
from rltrain.networks.picks import EntityScores, split
from rltrain.networks.replay_encoders import replay_encoder

# The gaps between entities' Q-values are far smaller than the values. This scales the entities' scores, and so both
# their first weights and the noise of their gradient steps.
ENTITY_SCALE = 0.1


class QNetwork(nn.Module):
    """Outputs [..., branches × options, atoms]: each option's value, or its distribution's logits or quantiles.

    If `dueling` (Wang et al. 2016), `layers` give advantages, and the state's value has a last hidden layer of its own.
    """

    def __init__(self, networks: Networks, atoms: int, dueling: bool, noisy_sigma: float | None) -> None:
        super().__init__()
        networks = networks.with_hidden(networks.settings.q_hidden())
        self.branches = Branches(*networks.spaces.action_shape)
        self.encoder = replay_encoder(networks, networks.actor_keys, acts=True)
        self.nonlinearity = networks.nonlinearity()
        self.atoms = atoms
        widths = [self.encoder.size, *networks.hidden]
        outputs = 1 + networks.spaces.other_actions if networks.picks else networks.spaces.action_width
        shapes = list(pairwise([*widths, outputs * atoms]))
        value_shapes = list(pairwise([*widths[-2:], atoms])) if dueling else []
        self.layers, self.value_layers = (
            nn.ModuleList(NoisyLinear(*shape, noisy_sigma) if noisy_sigma else Linear(*shape) for shape in stream)
            for stream in (shapes, value_shapes)
        )
        self.noise_sizes = [sum(shape) for shape in shapes + value_shapes] if noisy_sigma else []
        self.scores = None
        if networks.picks:
            width = networks.settings.entity_width
            self.scores = EntityScores(widths[-1], width, atoms, gain=ENTITY_SCALE, noisy_sigma=noisy_sigma)
            if noisy_sigma:
                self.noise_sizes.insert(len(shapes), width + atoms)

    def forward(self, observation: Tensors, noise: Tensor | None = None) -> Tensor:
        return self.from_features(self.encoder(observation), noise)

    def from_features(self, encoded: Tensor, noise: Tensor | None) -> Tensor:
        noises = iter(noise.split(self.noise_sizes, dim=-1) if noise is not None and self.noise_sizes else ())

        def apply(layer: nn.Module, x: Tensor) -> Tensor:
            return layer(x, next(noises, None)) if self.noise_sizes else layer(x)

        *hidden, last = self.layers
        entities, context = split(encoded, self.encoder.size) if self.scores else (encoded, encoded)
        features = [context]
        for layer in hidden:
            features.append(self.nonlinearity(apply(layer, features[-1])))
        output = apply(last, features[-1]).unflatten(-1, (-1, self.atoms))
        if self.scores:
            scores = self.scores(entities, features[-1], output, next(noises, None))
            output = output[..., :1, :] + (ENTITY_SCALE if self.atoms == 1 else 1) * scores
        if not self.value_layers:
            return output
        x = self.nonlinearity(apply(self.value_layers[0], features[-2])) if hidden else features[0]
        value = apply(self.value_layers[-1], x)[..., None, None, :]
        if self.scores:
            return value[..., 0, :] + self.scores.centred(entities, output)
        advantage = output.unflatten(-2, (self.branches.size, self.branches.options))
        return (value + advantage - advantage.mean(-2, keepdim=True)).flatten(-3, -2)


class Critics(nn.Module):
    """`count` Q-functions, run as one batched call over one encoder.

    An actor with the same keys reads the encoder's features too, but only the critics train it (Yarats et al. 2021).
    """

    def __init__(
        self,
        networks: Networks,
        count: int,
        quantiles: int = 1,
        build_mlp: Callable[[int, int, int], MLP] | None = None,
    ) -> None:
        """Build the critics. `build_mlp` takes the numbers of inputs, outputs and copies."""
        super().__init__()
        networks = networks.for_critic
        spaces = networks.spaces
        self.count = count
        self.encoder = replay_encoder(networks, networks.critic_keys, acts=False)
        build = build_mlp or networks.action_mlp
        if spaces.continuous:
            self.mlp = build(self.encoder.size + spaces.action_size, quantiles, count)
        else:
            self.mlp = build(self.encoder.size, spaces.action_shape[1], count)

    def forward(self, features: Tensor, action: Tensor | None = None) -> Tensor:
        """Return [batch, count] or [batch, count, quantiles] for an `action`, and else [batch, count, actions]."""
        inputs = features if action is None else torch.cat([features, action], dim=-1)
        values = self.mlp(inputs[:, None].expand(-1, self.count, -1))
        return values if action is None else values.squeeze(-1)

    def of_action(self, observation: Tensors, action: Tensor) -> Tensor:
        """Return the values [batch, count] of a stored `action` [batch, size], which is continuous or discrete."""
        features = self.encoder(observation)
        if action.is_floating_point():
            return self(features, action)
        values = self(features)
        return (values * one_hot(action, values.shape[-1])).sum(-1)
