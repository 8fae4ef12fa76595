"""Running statistics, kept on the device."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from rltrain.maths.returns import discounted_sum

# Adds a tensor up over the processes of a run.
Total = Callable[[Tensor], Tensor]


class Moments(nn.Module):
    """The mean and variance of all that it has seen (Chan et al. 1979).

    With s the new batch's share of the count and δ its mean less the old one:
    μ ← μ + sδ,  σ² ← (1 − s)σ² + sσ²_batch + s(1 − s)δ²
    """

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, size: int, scale_free: bool = False) -> None:
        super().__init__()
        self.scale_free = scale_free
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def update(self, values: Tensor, alive: Tensor | None, total: Total) -> None:
        """`values` is [..., size], and `alive` [...] says which of them count."""
        values = values.reshape(-1, len(self.mean))
        weight = values.new_ones(len(values), 1) if alive is None else alive.reshape(-1, 1).float()
        count = total(weight.sum())
        divisor = count if alive is None else count.clamp(min=1)
        mean = total((weight * values).sum(0)) / divisor
        variance = total((weight * (values - mean) ** 2).sum(0)) / divisor
        share = count / self.count.add_(count.long()).clamp(min=1)
        shift = mean - self.mean
        self.variance.lerp_(variance, share).add_(share * (1 - share) * shift**2)
        self.mean.add_(share * shift)

    def inverse_std(self) -> Tensor:
        """The usual floor, 1e-8, would flatten small values. A `scale_free` one only hides a constant's rounding."""
        floor = (1e-5 * self.mean) ** 2 + 1e-30 if self.scale_free else 1e-8
        return (self.variance + floor).rsqrt()


class RewardNormalizer(nn.Module):
    """Divides rewards by the spread of the running return G ← r + γG. With no `clip` it does nothing."""

    def __init__(
        self, num_envs: int, num_agents: int, gamma: float, clip: float | None = None, scale_free: bool = False
    ) -> None:
        super().__init__()
        self.gamma = gamma
        self.clip = clip
        self.moments = Moments(1, scale_free) if clip else None
        self.running = torch.zeros(num_envs, num_agents)

    def scale(self) -> Tensor | float:
        return 1.0 if self.moments is None else self.moments.inverse_std()

    def forward(self, reward: Tensor) -> Tensor:
        return reward if self.clip is None else (reward * self.scale()).clamp(-self.clip, self.clip)

    def update(self, reward: Tensor, done: Tensor, alive: Tensor | None, total: Total) -> None:
        """Each tensor is [steps, envs, agents]."""
        assert self.moments is not None
        # The sum runs forward in time, so it is a discounted sum over the reversed rollout.
        keep = self.gamma * ~done
        rewards = torch.cat([reward[:1] + self.running, reward[1:]])
        returns = discounted_sum(rewards.flip(0), keep.roll(1, 0).flip(0)).flip(0)
        self.running.copy_(returns[-1] * keep[-1])
        self.moments.update(returns, alive, total)
