"""Turns an actor's features [..., agents, width] into a distribution over actions, and samples from it.

Each part of an action has its own head, which finds its mask among the observation's fields.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rltrain.maths.distributions import Categorical, Gaussian, Joint, TanhGaussian, one_hot
from rltrain.maths.trees import Tensors
from rltrain.networks.factory import Networks
from rltrain.networks.layers import Linear
from rltrain.networks.picks import EntityScores, split
from rltrain.runtime.randomness import Random
from rltrain.spaces.actions import ActionSlot

# A small last layer starts the policy near uniform, whatever the observation.
POLICY_GAIN = 0.01


class CategoricalHead(nn.Module):
    def __init__(self, inputs: int, slot: ActionSlot, copies: int, outputs: int | None = None) -> None:
        super().__init__()
        self.slot = slot
        self.noise_shape = slot.shape
        self.logits = Linear(inputs, outputs or math.prod(slot.shape), copies, POLICY_GAIN)

    def forward(self, features: Tensor, observation: Tensors) -> Categorical:
        logits = self.logits(features).unflatten(-1, self.slot.shape)
        return Categorical.from_logits(logits, observation.get(self.slot.mask_field))

    def noise(self, random: Random, steps: int, *batch: int) -> Tensor:
        return random.gumbel(steps, *batch, *self.noise_shape)

    def sample(self, features: Tensor, observation: Tensors, noise: Tensor | None) -> Tensor:
        return self(features, observation).sample(noise)

    def env_action(self, action: Tensor) -> Tensor:
        return action

    def embed(self, action: Tensor) -> Tensor:
        """Encode an action as a one-hot input for a network."""
        return one_hot(action, self.slot.shape[1]).flatten(-2)


class PickHead(CategoricalHead):
    """Gives each entity its own logit, from the packed features of picks.py."""

    def __init__(self, inputs: int, slot: ActionSlot, copies: int, width: int, other_actions: int) -> None:
        super().__init__(inputs, slot, copies, 1 + other_actions)
        self.inputs = inputs
        self.scores = EntityScores(inputs, width, copies=copies, gain=POLICY_GAIN)

    def forward(self, features: Tensor, observation: Tensors) -> Categorical:
        entities, context = split(features, self.inputs)
        logits = self.scores(entities, context, self.logits(context)[..., None]).mT
        return Categorical.from_logits(logits, observation.get(self.slot.mask_field))


def discrete_head(networks: Networks, inputs: int, slot: ActionSlot, copies: int) -> CategoricalHead:
    if networks.picks:
        return PickHead(inputs, slot, copies, networks.settings.entity_width, networks.spaces.other_actions)
    return CategoricalHead(inputs, slot, copies)


class GaussianHead(nn.Module):
    """Outputs a Gaussian whose learned standard deviation does not depend on the state."""

    def __init__(self, inputs: int, slot: ActionSlot, copies: int, log_std: float, squash: bool) -> None:
        super().__init__()
        self.slot = slot
        self.noise_shape = slot.shape
        self.squash = squash
        self.distribution = TanhGaussian if squash else Gaussian
        self.mean = Linear(inputs, slot.shape[0], copies, POLICY_GAIN)
        self.log_std = nn.Parameter(torch.full((copies, *slot.shape), log_std))

    def forward(self, features: Tensor, observation: Tensors) -> Gaussian:
        mean = self.mean(features)
        return self.distribution(mean, self.log_std.expand_as(mean), observation.get(self.slot.mask_field))

    def noise(self, random: Random, steps: int, *batch: int) -> Tensor:
        return random.normal(steps, *batch, *self.noise_shape)

    def sample(self, features: Tensor, observation: Tensors, noise: Tensor | None) -> Tensor:
        return self(features, observation).sample(noise)

    def env_action(self, action: Tensor) -> Tensor:
        return action.tanh() if self.squash else action

    def embed(self, action: Tensor) -> Tensor:
        """Return an action as the env executed it, as an input for a network."""
        return self.env_action(action).clamp(-1, 1)


class StateDependentHead(GaussianHead):
    """gSDE (Raffin et al. 2021): a = μ(s) + φ(s)ᵀW, with W ~ N(0, σ²) held for `every` steps or for the rollout."""

    def __init__(
        self, inputs: int, slot: ActionSlot, copies: int, log_std: float, squash: bool, every: int | None
    ) -> None:
        super().__init__(inputs, slot, copies, log_std, squash)
        self.every = every
        self.noise_shape = (inputs, *slot.shape)
        self.log_std = nn.Parameter(torch.full((copies, *self.noise_shape), log_std))

    def forward(self, features: Tensor, observation: Tensors) -> Gaussian:
        variance = torch.einsum("...af,afd->...ad", features.detach() ** 2, (2 * self.log_std).exp())
        log_std = 0.5 * (variance + 1e-6).log()
        return self.distribution(self.mean(features), log_std, observation.get(self.slot.mask_field))

    def noise(self, random: Random, steps: int, *batch: int) -> Tensor:
        every = min(self.every or steps, steps)
        draws = super().noise(random, math.ceil(steps / every), *batch)
        return draws.expand(steps, *draws.shape[1:]) if every == steps else draws.repeat_interleave(every, 0)[:steps]

    def sample(self, features: Tensor, observation: Tensors, noise: Tensor | None) -> Tensor:
        action = self.mean(features)
        if noise is not None:
            action = action + (features[..., None] * self.log_std.exp() * noise).sum(-2)
        used = observation.get(self.slot.mask_field)
        return action if used is None else action * used


class JointHead(nn.Module):
    """Combines the heads of an action with several parts. Their actions are concatenated, and so is their noise."""

    def __init__(self, heads: Sequence[CategoricalHead | GaussianHead]) -> None:
        super().__init__()
        self.parts: Any = nn.ModuleList(heads)

    def forward(self, features: Tensor, observation: Tensors) -> Joint:
        return Joint(tuple(head(features, observation) for head in self.parts))

    def noise(self, random: Random, steps: int, *batch: int) -> Tensor:
        return torch.cat([head.noise(random, steps, *batch).flatten(1 + len(batch)) for head in self.parts], dim=-1)

    def sample(self, features: Tensor, observation: Tensors, noise: Tensor | None) -> Tensor:
        noises: list[Tensor | None] = [None] * len(self.parts)
        if noise is not None:
            pieces = noise.split([math.prod(head.noise_shape) for head in self.parts], dim=-1)
            noises = [piece.unflatten(-1, head.noise_shape) for head, piece in zip(self.parts, pieces)]
        actions = [head.sample(features, observation, part_noise) for head, part_noise in zip(self.parts, noises)]
        return torch.cat(actions, dim=-1)  # beside a continuous part, indices are promoted to floats

    def env_action(self, action: Tensor) -> Tensor:
        return torch.cat([head.env_action(action[..., head.slot.columns]) for head in self.parts], dim=-1)

    def embed(self, action: Tensor) -> Tensor:
        return torch.cat([head.embed(action[..., head.slot.columns]) for head in self.parts], dim=-1)


PolicyHead = CategoricalHead | GaussianHead | JointHead
