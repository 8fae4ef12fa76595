"""Running normalisation of observations and rewards, on the device."""

from typing import Any

import torch
from torch import Tensor, nn

from rltrain.engine.ranks import Ranks
from rltrain.maths.returns import discounted_sum
from rltrain.replay.rollout import Rollout
from rltrain.spaces.agents import Spaces


class Moments(nn.Module):
    """The mean and variance of all that it has seen (Chan et al. 1979)."""

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def update(self, values: Tensor, alive: Tensor | None, ranks: Ranks) -> None:
        values = values.reshape(-1, len(self.mean))
        weight = values.new_ones(len(values), 1) if alive is None else alive.reshape(-1, 1).float()
        count = ranks.sum(weight.sum())
        mean = ranks.sum((weight * values).sum(0)) / count
        variance = ranks.sum((weight * (values - mean) ** 2).sum(0)) / count
        share, shift = count / self.count.add_(count.long()), mean - self.mean
        self.variance.lerp_(variance, share).add_(share * (1 - share) * shift**2)
        self.mean.add_(share * shift)

    def inverse_std(self) -> Tensor:
        return (self.variance + 1e-8).rsqrt()


class ObservationNormalizer(nn.Module):
    """Standardises every field but images. With no `clip` it does nothing.

    All networks share one, target networks too, so rollouts and replay hold raw observations.
    """

    def __init__(self, spaces: Spaces, clip: float | None) -> None:
        super().__init__()
        self.clip = clip
        names = [name for name in ("vector", "state", "extra") if clip and name in spaces.fields]
        self.by_field: dict[str, Moments] = {name: Moments(spaces.fields[name][0][0]) for name in names}
        self.moments = nn.ModuleDict(self.by_field)

    def forward(self, observation: dict[str, Tensor], field: str) -> Tensor:
        if self.clip is None:
            return observation[field]
        moments = self.by_field[field]
        return ((observation[field] - moments.mean) * moments.inverse_std()).clamp(-self.clip, self.clip)

    def update(self, rollout: Rollout, ranks: Ranks) -> None:
        for field, moments in self.by_field.items():
            moments.update(rollout.observation[field], rollout.observation.get("alive"), ranks)

    def __deepcopy__(self, memo: Any) -> "ObservationNormalizer":
        return self


class RewardNormalizer(nn.Module):
    """Divides rewards by the spread of the running discounted return. With no `clip` it does nothing."""

    def __init__(self, num_envs: int, num_agents: int, gamma: float, clip: float | None) -> None:
        super().__init__()
        self.gamma, self.clip = gamma, clip
        self.moments = Moments(1) if clip else None
        self.running = torch.zeros(num_envs, num_agents)

    def scale(self) -> Tensor | float:
        return 1.0 if self.moments is None else self.moments.inverse_std()

    def forward(self, reward: Tensor) -> Tensor:
        return reward if self.clip is None else (reward * self.scale()).clamp(-self.clip, self.clip)

    def update(self, rollout: Rollout, ranks: Ranks) -> None:
        if self.moments is None:
            return
        # The sum runs forward in time, so it is a discounted sum over the reversed rollout.
        keep = self.gamma * ~rollout.done
        rewards = torch.cat([rollout.reward[:1] + self.running, rollout.reward[1:]])
        returns = discounted_sum(rewards.flip(0), keep.roll(1, 0).flip(0)).flip(0)
        self.running.copy_(returns[-1] * keep[-1])
        self.moments.update(returns, rollout.observation.get("alive"), ranks)
