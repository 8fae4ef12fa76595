"""From an actor's features to a distribution over actions, and to a draw from it."""

import torch
from torch import Tensor, nn

from rltrain.engine.randomness import Random
from rltrain.maths.distributions import Categorical, Gaussian, TanhGaussian, one_hot
from rltrain.networks.layers import Linear

# A small last layer starts the policy near uniform, whatever the observation.
POLICY_GAIN = 0.01


class CategoricalHead(nn.Module):
    def __init__(self, inputs: int, shape: tuple[int, ...], copies: int) -> None:
        super().__init__()
        self.shape = shape
        self.logits = Linear(inputs, shape[0] * shape[1], copies, POLICY_GAIN)

    def forward(self, features: Tensor, allowed: Tensor | None) -> Categorical:
        return Categorical.from_logits(self.logits(features).unflatten(-1, self.shape), allowed)

    def noise(self, random: Random, steps: int, *batch: int) -> Tensor:
        return random.gumbel(steps, *batch, *self.shape)

    def sample(self, features: Tensor, allowed: Tensor | None, noise: Tensor | None) -> Tensor:
        return self(features, allowed).sample(noise)

    def env_action(self, action: Tensor) -> Tensor:
        return action

    def embed(self, action: Tensor) -> Tensor:
        """An action as a network's input."""
        return one_hot(action, self.shape[1]).flatten(-2)


class GaussianHead(nn.Module):
    """A learned standard deviation that does not depend on the state."""

    def __init__(self, inputs: int, size: int, copies: int, log_std: float, squash: bool) -> None:
        super().__init__()
        self.size, self.squash = size, squash
        self.distribution = TanhGaussian if squash else Gaussian
        self.mean = Linear(inputs, size, copies, POLICY_GAIN)
        self.log_std = nn.Parameter(torch.full((copies, size), log_std))

    def forward(self, features: Tensor, used: Tensor | None) -> Gaussian:
        mean = self.mean(features)
        return self.distribution(mean, self.log_std.expand_as(mean), used)

    def noise(self, random: Random, steps: int, *batch: int) -> Tensor:
        return random.normal(steps, *batch, self.size)

    def sample(self, features: Tensor, used: Tensor | None, noise: Tensor | None) -> Tensor:
        return self(features, used).sample(noise)

    def env_action(self, action: Tensor) -> Tensor:
        return action.tanh() if self.squash else action

    def embed(self, action: Tensor) -> Tensor:
        """An action as the env took it, as a network's input."""
        return self.env_action(action).clamp(-1, 1)


class StateDependentHead(GaussianHead):
    """gSDE (Raffin et al. 2021): a = μ(s) + φ(s)ᵀW, with W ~ N(0, σ²) held for `every` steps or for the rollout."""

    def __init__(self, inputs: int, size: int, copies: int, log_std: float, squash: bool, every: int | None) -> None:
        super().__init__(inputs, size, copies, log_std, squash)
        self.every = every
        self.log_std = nn.Parameter(torch.full((copies, inputs, size), log_std))

    def forward(self, features: Tensor, used: Tensor | None) -> Gaussian:
        variance = torch.einsum("...af,afd->...ad", features.detach() ** 2, (2 * self.log_std).exp())
        return self.distribution(self.mean(features), 0.5 * (variance + 1e-6).log(), used)

    def noise(self, random: Random, steps: int, *batch: int) -> Tensor:
        every = min(self.every or steps, steps)
        draws = random.normal(-(-steps // every), *batch, *self.log_std.shape[1:])
        return draws.expand(steps, *draws.shape[1:]) if every == steps else draws.repeat_interleave(every, 0)[:steps]

    def sample(self, features: Tensor, used: Tensor | None, noise: Tensor | None) -> Tensor:
        action = self.mean(features)
        if noise is not None:
            action = action + (features[..., None] * self.log_std.exp() * noise).sum(-2)
        return action if used is None else action * used
