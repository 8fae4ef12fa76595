"""Running statistics, kept on the device.

Both normalisers are linear on every value that training has seen. Clipping would hide a rare large reward or merge two
rare states, and so change the optimal policy. When a value lies far out, they lower their scale instead.
"""

from typing import Protocol

import torch
from torch import Tensor, nn

from rltrain.maths.returns import discounted_sum

# A standard deviation below this share of the mean is only float32 rounding error in a constant.
ROUNDING = 2 * torch.finfo(torch.float32).eps
# A normalised return may be this many times larger than the largest normalised reward.
RETURN_TO_REWARD = 10
# Inherited statistics are dropped if the first rewards are this many times smaller than those were.
STALE_RATIO = 100


class Reducer(Protocol):
    """Combines a tensor over the processes of a run."""

    def sum(self, tensor: Tensor) -> Tensor: ...

    def max(self, tensor: Tensor) -> Tensor: ...


class Moments(nn.Module):
    """Tracks the mean and variance of all the values so far (Chan et al. 1979).

    With s the new batch's share of the count, and δ its mean minus the old mean:
    μ ← μ + sδ,  σ² ← (1 − s)σ² + sσ²_batch + s(1 − s)δ²

    The variance has a floor, which rises so that no value is more than `limit` standard deviations from the mean. For
    values that are scaled but not `centred`, that distance is from zero.
    """

    mean: Tensor
    variance: Tensor
    floor: Tensor
    count: Tensor
    final_count: int | None = None  # statistics that feed a frozen layer stand still once they have this many values

    def __init__(self, size: int, limit: float, centred: bool = True) -> None:
        super().__init__()
        self.limit = limit
        self.centred = centred
        for name in ("mean", "variance", "floor"):
            self.register_buffer(name, torch.zeros(size))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def update(self, values: Tensor, valid: Tensor | None, ranks: Reducer) -> None:
        """Add `values` [..., size] to the statistics, counting only those where `valid` [...] is true."""
        if self.final_count is not None and self.count >= self.final_count:
            return
        values = values.reshape(-1, len(self.mean))
        weight = values.new_ones(len(values), 1) if valid is None else valid.reshape(-1, 1).float()
        count = ranks.sum(weight.sum())
        divisor = count if valid is None else count.clamp(min=1)
        if valid is None:
            low = -ranks.max(-values.amin(0))
            high = ranks.max(values.amax(0))
        else:
            both = torch.where(weight > 0, torch.stack([-values, values]), -torch.inf)
            negative_low, high = torch.where(count > 0, ranks.max(both.amax(1)), torch.stack([-self.mean, self.mean]))
            low = -negative_low
        # The clamp undoes the sum's rounding for a constant, whose variance is then exactly 0.
        mean = (ranks.sum((weight * values).sum(0)) / divisor).clamp(low, high)
        variance = ranks.sum((weight * (values - mean) ** 2).sum(0)) / divisor
        self.note_range(low, high)
        share = count / self.count.add_(count.long()).clamp(min=1)
        shift = mean - self.mean
        self.variance.lerp_(variance, share).add_(share * (1 - share) * shift**2)
        self.mean.add_(share * shift)
        furthest = torch.maximum(high - self.mean, self.mean - low) if self.centred else torch.maximum(high, -low)
        self.floor.clamp_(min=(furthest / self.limit) ** 2)

    def note_range(self, low: Tensor, high: Tensor) -> None:
        """Take the range of a batch that has not been counted yet."""

    def inverse_std(self, if_constant: float = 0.0) -> Tensor:
        """Return 1/σ, or `if_constant` where the values have never varied."""
        variance = torch.maximum(self.variance, self.floor)
        return torch.where(variance > (ROUNDING * self.mean) ** 2, variance.rsqrt(), if_constant)


class MomentsWithRange(Moments):
    """Also tracks the lowest and the highest of all the values so far."""

    low: Tensor
    high: Tensor

    def __init__(self, size: int, limit: float) -> None:
        super().__init__(size, limit)
        self.register_buffer("low", torch.zeros(size))
        self.register_buffer("high", torch.zeros(size))

    def note_range(self, low: Tensor, high: Tensor) -> None:
        self.low.copy_(torch.where(self.count > 0, torch.minimum(self.low, low), low))
        self.high.copy_(torch.where(self.count > 0, torch.maximum(self.high, high), high))


class RewardNormalizer(nn.Module):
    """Divides rewards by the standard deviation of the running return G ← r + γG.

    It divides by more where that keeps every reward so far within ± `clip`, and every G within ± `return_limit`,
    which is ten times `clip` by default. With no `clip` it does nothing.
    """

    def __init__(
        self, num_envs: int, num_agents: int, gamma: float, clip: float | None = None, return_limit: float | None = None
    ) -> None:
        super().__init__()
        self.gamma = gamma
        self.clip = clip
        self.moments = Moments(1, return_limit or RETURN_TO_REWARD * clip, centred=False) if clip else None
        self.running = torch.zeros(num_envs, num_agents)

    def scale(self) -> Tensor | float:
        return 1.0 if self.moments is None else self.moments.inverse_std(if_constant=1.0)

    def forward(self, reward: Tensor) -> Tensor:
        return reward if self.moments is None else reward * self.scale()

    def update(self, reward: Tensor, done: Tensor, valid: Tensor | None, ranks: Reducer) -> None:
        """Add a rollout's running returns to the statistics. Each tensor is [steps, envs, agents]."""
        assert self.moments is not None
        # The sum runs forward in time, so it is a discounted sum over the reversed rollout.
        keep = self.gamma * ~done
        rewards = torch.cat([reward[:1] + self.running, reward[1:]])
        returns = discounted_sum(rewards.flip(0), keep.roll(1, 0).flip(0)).flip(0)
        self.running.copy_(returns[-1] * keep[-1])
        self.moments.update(returns, valid, ranks)
        self.make_room_for(ranks.max((reward if valid is None else reward * valid).abs().amax()))

    def restart_if_far_too_large(self, magnitude: Tensor) -> None:
        """Reset statistics inherited from another run, if they would scale rewards of this `magnitude` to almost 0."""
        if self.moments is not None:
            usual = (1 - self.gamma) / self.moments.inverse_std(if_constant=1.0)
            is_stale = (magnitude > 0) & (magnitude < usual / STALE_RATIO)
            for statistic in self.moments.buffers():
                statistic.masked_fill_(is_stale[0], 0)

    def make_room_for(self, magnitude: Tensor) -> None:
        """Lower the scale, if a reward of this `magnitude` would otherwise exceed `clip`."""
        if self.moments is not None and self.clip:
            self.moments.floor.clamp_(min=(magnitude * (1 / self.clip)) ** 2)
