"""Learning under `constraints`, with a PID Lagrangian (Stooke et al. 2020) that changes only the reward.

The algorithm learns from r − λc. Replay stores the cost c, so an old step is replayed with the present λ.
The controller watches greedy episodes, since the noisy policy of training has another cost than the one that is used.
"""

import math
from functools import cache
from typing import Any, ClassVar

import numpy as np
import pydantic
import torch
from torch import Tensor, nn

from rltrain.algorithms.base import Algorithm
from rltrain.algorithms.extensions.hooks import ActorOutput
from rltrain.algorithms.on_policy.base import OnPolicy
from rltrain.algorithms.settings import AlgorithmSettings, ExtensionKeys
from rltrain.data.costs import CostSums
from rltrain.data.rollout import Steps
from rltrain.errors import InputError
from rltrain.maths.pid import Gains, PIDController
from rltrain.maths.trees import Tensors
from rltrain.networks.settings import NetworkSettings
from rltrain.spaces.agents import Spaces

# The controller's clock has this many ticks in a run, so that its gains suit any budget.
TICKS = 200
GAINS = Gains(proportional=2.0, integral=0.15, derivative=0.0, smoothing=0.4)
FINAL_GAIN = 0.4  # the gains fall to this share, as the policy settles
MOST_TICKS_AT_ONCE = 4
# With many envs an episode takes many ticks, so a cost is known late, and the full gains would make λ swing.
# Beyond these delays in ticks, the proportional and the integral gain fall in inverse proportion.
PROPORTIONAL_DELAY = 4
INTEGRAL_DELAY = 6
# The controller's output u gives λ = KNEE (eᵘ − 1). So λ can be 0, and can still cover orders of magnitude.
KNEE = 0.05
LARGEST_MULTIPLIER = 100.0
STATISTICS_RATE = 0.1  # the weight of one tick in the running statistics of episodes
# The controller aims below the limit: by a share of it, for its own error, and by a share of the standard deviation of
# an episode's cost, since a mean over a few dozen new episodes must keep the limit too.
MARGIN_OF_LIMIT = 0.04
MARGIN_OF_STD = 0.3
MARGIN_OF_STD_WITH_REPLAY = 0.7  # such a policy moves with every update, up to the last
LARGEST_MARGIN = 0.5  # as a share of the limit
# With continuous actions, the entropy bonus of A2C and PPO rises with λ, up to this weight at this λ.
ENTROPY_COEF = 0.005
FULL_ENTROPY_AT = 0.1


class ConstraintKeys(ExtensionKeys):
    """Gives an algorithm's settings the run's `constraints`, which are not stored among its own keys."""

    limits: ClassVar[dict[str, float]]
    changes_reward: ClassVar = True

    def extensions(self) -> list[str]:
        return [*super().extensions(), *(f"{name} ≤ {limit:g}" for name, limit in self.limits.items())]

    def check(self, spaces: Spaces, network: NetworkSettings, num_envs: int) -> None:
        if self.is_offline:
            raise InputError(
                f"{self.name} never plays, so it cannot learn under constraints. Leave them out, or use ppo or sac."
            )
        if self.teacher_name() and "teacher" not in self.switched_on:
            raise InputError(
                f"{self.name} only imitates, so it cannot learn under constraints. Use ppo with algo.teacher instead."
            )
        if hasattr(self, "only_rewarded"):
            raise InputError("self-imitation repeats high returns whatever they cost. Leave out it or constraints.")
        if getattr(self, "policy_checkpoints", False):
            raise InputError(
                "TD7 judges checkpoints by reward alone, so constraints need algo.policy_checkpoints=false."
            )
        super().check(spaces, network, num_envs)


@cache
def with_constraints(schema: type[AlgorithmSettings], limits: tuple[tuple[str, float], ...]) -> type[AlgorithmSettings]:
    bases: Any = ConstraintKeys, schema
    constrained = pydantic.create_model(schema.__name__, __base__=bases, __module__=schema.__module__)
    constrained.limits = dict(limits)
    return constrained


class Multiplier(nn.Module):
    """The Lagrange multiplier of one limit, with the statistics that free it from the units of cost and reward."""

    value: Tensor  # λ. At 1, the penalty is as large as the reward.
    price: Tensor  # what a unit of cost takes from the env's reward
    ticks: Tensor  # since the controller last had a measurement
    step_squares: Tensor  # the number of steps so far, and the mean squares of their costs and their rewards
    means: Tensor  # of the recent costs of sampled and of greedy episodes
    variances: Tensor
    weights: Tensor  # how much of each running average has been measured, from 0 to 1
    squared_error: Tensor

    def __init__(self, limit: float, limits_sampling: bool, margin_of_std: float = MARGIN_OF_STD) -> None:
        super().__init__()
        self.limit = limit
        self.limits_sampling = limits_sampling
        self.margin_of_std = margin_of_std
        self.controller = PIDController(ceiling=math.log1p(LARGEST_MULTIPLIER / KNEE))
        shapes = {"value": (), "price": (), "ticks": (), "squared_error": (), "step_squares": (3,)}
        for name, shape in (shapes | dict.fromkeys(("means", "variances", "weights"), (2,))).items():
            self.register_buffer(name, torch.zeros(shape))

    def update(self, sums: CostSums, progress: float, ticks: int, delay: float = 0.0) -> None:
        """Move λ, given the episodes and steps since the last update.

        `progress` is the share of the run so far, and `delay` is the number of ticks that an episode takes.
        """
        rates = [self._add_episodes(kind, row, ticks) for kind, row in enumerate(sums.episodes.tolist())]
        targets = [self.target(kind) for kind in range(2)]
        excess = self.means.numpy(force=True) - targets
        kind = int(np.argmax(excess)) if self.limits_sampling and rates[0] else 1
        count, total, squares = sums.episodes[kind]
        cost = total / count
        squared_error = max(0.0, squares / count - cost**2) + (cost - targets[kind]) ** 2
        self.squared_error.lerp_(self.squared_error.new_tensor(squared_error), rates[1])
        unit = math.sqrt(float(self.squared_error) + self.limit**2) or 1.0

        fade = 1 - (1 - FINAL_GAIN) * progress
        gains = GAINS._replace(
            proportional=fade * GAINS.proportional / max(1, delay / PROPORTIONAL_DELAY),
            integral=fade * GAINS.integral / max(1, delay / INTEGRAL_DELAY),
        )
        for _ in range(ticks):
            output = self.controller.update(cost, targets[kind], unit, gains)
        self.value.fill_(KNEE * math.expm1(output))
        self.price.copy_(self.value * self._reward_per_cost(sums))

    def target(self, kind: int) -> float:
        margin = MARGIN_OF_LIMIT * abs(self.limit) + self.margin_of_std * math.sqrt(self.variances[kind])
        return self.limit - min(margin, LARGEST_MARGIN * abs(self.limit))

    def _add_episodes(self, kind: int, sums: list[float], ticks: int) -> float:
        """Add episodes to the running mean and variance of their kind, and return the weight that they got."""
        count, total, squares = sums
        if not count:
            return 0.0
        added = 1 - (1 - STATISTICS_RATE) ** ticks
        weight = added + (1 - added) * float(self.weights[kind])
        self.weights[kind] = weight
        rate = added / weight
        mean = total / count
        shift = mean - float(self.means[kind])
        variance = max(0.0, squares / count - mean**2) + (1 - rate) * shift**2
        self.variances[kind].add_(rate * (variance - self.variances[kind]))
        self.means[kind].add_(rate * shift)
        return rate

    def _reward_per_cost(self, sums: CostSums) -> float:
        """Return the ratio of the root mean squares of all rewards and all costs so far."""
        count, *squares = sums.steps.tolist()
        so_far = self.step_squares
        so_far[0] += count
        so_far[1:].lerp_(so_far.new_tensor([total / count for total in squares]), count / float(so_far[0]))
        cost, reward = so_far[1:].sqrt().tolist()
        return (reward or 1.0) / cost if cost else 0.0


class Lagrangian:
    """The reward transform (r − Σₖ priceₖ cₖ) / (1 + Σₖ λₖ), whose divisor keeps the values' size as λ grows."""

    def __init__(self, algorithm: Algorithm) -> None:
        assert isinstance(algorithm.settings, ConstraintKeys)
        self.algorithm: Any = algorithm
        is_actor_critic = isinstance(algorithm, OnPolicy)
        # With discrete actions, the best policy within a limit may be a random one, which evaluation then samples.
        limits_sampling = is_actor_critic and not algorithm.spaces.continuous
        if is_actor_critic and algorithm.spaces.continuous:
            algorithm.extensions.loss_terms.append(self.keep_exploring)
        margin = MARGIN_OF_STD_WITH_REPLAY if algorithm.settings.learns_from_replay else MARGIN_OF_STD
        self.multipliers = {
            name: algorithm.keep(f"limit_{name}".replace(".", "/"), Multiplier(limit, limits_sampling, margin))
            for name, limit in sorted(algorithm.settings.limits.items())
        }
        for name, multiplier in self.multipliers.items():
            algorithm.counters[f"constraint/{name}/multiplier"] = multiplier.value
            algorithm.counters[f"constraint/{name}/price"] = multiplier.price

    def learn(self, steps: Steps) -> None:
        """Do nothing, since the multipliers learn from whole episodes, in `update`."""

    def __call__(self, steps: Steps, reward: Tensor) -> Tensor:
        for name, multiplier in self.multipliers.items():
            cost = steps.info[name].nan_to_num(0.0)  # an absent agent has none
            reward = reward - self.algorithm.normalize_reward(multiplier.price * cost)
        return reward / (1 + self._total())

    def _total(self) -> Tensor:
        return torch.stack([multiplier.value for multiplier in self.multipliers.values()]).sum()

    def keep_exploring(self, actor: ActorOutput) -> tuple[Tensor, Tensors]:
        """Top up the entropy bonus while a limit binds.

        The penalty also punishes exploration noise, which the greedy policy does not have. So the noise would collapse,
        and the policy could no longer follow the price back down after an overshoot.
        """
        wanted = ENTROPY_COEF * (self._total() / FULL_ENTROPY_AT).clamp(max=1)
        return -(wanted - self.algorithm.entropy_coef).relu() * actor.mean(actor.policy.entropy()), {}

    def update(self, sums: dict[str, CostSums], progress: float, ticks: int, delay: float) -> bool:
        """Let these ticks pass. Return whether the sums were used, which they are once they have a greedy episode."""
        has_measurement = any(each.episodes[1, 0] for each in sums.values())
        for name, multiplier in self.multipliers.items():
            multiplier.ticks.add_(ticks)
            if has_measurement:
                passed = min(int(multiplier.ticks), max(MOST_TICKS_AT_ONCE, round(delay)))
                multiplier.update(sums[name], min(progress, 1.0), passed, delay)
                multiplier.ticks.zero_()
        return has_measurement

    def report(self) -> dict[str, float]:
        return {
            f"constraint/{name}/{tag}": value
            for name, multiplier in self.multipliers.items()
            if multiplier.weights[1]
            for tag, value in (("greedy_cost", float(multiplier.means[1])), ("target", multiplier.target(1)))
        }
