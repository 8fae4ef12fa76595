"""Self-imitation learning: Oh et al. 2018. A2C, plus imitation of its own past steps that beat the value estimate."""

from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from rltrain.algorithms.base import Context
from rltrain.algorithms.on_policy.a2c import A2C, A2CSettings
from rltrain.algorithms.settings import BETA_KEYS
from rltrain.data.replay.buffer import ReplayBuffer
from rltrain.data.replay.priorities import Priorities
from rltrain.data.replay.samplers import ended_episodes
from rltrain.data.rollout import Rollout
from rltrain.maths.returns import discounted_sum
from rltrain.maths.trees import Tensors, take
from rltrain.networks.settings import NetworkSettings
from rltrain.schema import Count, Fraction, NonNegative, Positive, ScheduleKind, Whole
from rltrain.spaces.agents import Spaces

# Dividing by the count of valid samples alone would let a handful of them take a full-sized step.
MIN_VALID = 64


class SILSettings(A2CSettings):
    buffer_size: Count
    imitation_updates: Whole
    imitation_batch_size: Count
    imitation_oversample: bool
    imitation_entropy_coef: NonNegative
    imitation_value_coef: NonNegative
    advantage_clip: Positive | None
    only_rewarded: bool
    priority_alpha: Fraction
    priority_beta: Fraction
    priority_beta_schedule: ScheduleKind
    priority_beta_final: Fraction | None

    takes = "any actions; one agent"
    data_parallel = False
    switches: ClassVar = {
        "priority_alpha": BETA_KEYS,
        "imitation_updates": (
            "buffer_size",
            "imitation_batch_size",
            "imitation_oversample",
            "imitation_entropy_coef",
            "imitation_value_coef",
            "advantage_clip",
            "only_rewarded",
            "priority_alpha",
            *BETA_KEYS,
        ),
    }

    def incompatibility(self, spaces: Spaces) -> str | None:
        return "it takes one agent" if spaces.num_agents > 1 else None

    def check(self, spaces: Spaces, network: NetworkSettings, num_envs: int) -> None:
        self.refuse_memory(network)
        self.check_replay(self.buffer_size, spaces, network, num_envs)
        super().check(spaces, network, num_envs)

    def expected_updates(self, total_steps: int, num_envs: int) -> float:
        return (1 + self.imitation_updates) * super().expected_updates(total_steps, num_envs)


class SIL(A2C):
    settings: SILSettings
    replay: ReplayBuffer

    def __init__(self, settings: SILSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.replay = self.replay_buffer(settings.buffer_size, settings.priority_alpha, labels=("return",))
        self.beta = self.schedule("priority_beta")
        self.imitate = self.gradient_step(self.imitation_loss, self.optimizer, "imitation")
        self.counters = {"train/episodes_stored": torch.zeros(()), "train/best_return": torch.tensor(-torch.inf)}

    @property
    def priorities(self) -> Priorities:
        assert self.replay.priorities is not None
        return self.replay.priorities

    def update(self, rollout: Rollout) -> Tensors:
        self.store_episodes(rollout)
        metrics = super().update(rollout)
        storage = self.replay.storage
        stored = self.priorities.tree.levels[0].count_nonzero()
        drawable = int(stored)
        for _ in range(self.settings.imitation_updates if drawable else 0):
            indices, weight = self.sample(drawable)
            returns = self.replay.labels["return"][indices].to(weight.device) * self.normalize_reward.scale()
            outputs = self.imitate(storage.observations(indices), storage.read("action", indices), returns, weight)
            self.priorities.update(indices, outputs["advantage"])
        return metrics | {"train/steps_stored": stored}

    def sample(self, stored: int) -> tuple[Tensor, Tensor]:
        """Indices and importance weights, both [batch]. It draws at most `stored`, and pads with a weight of 0."""
        size = self.settings.imitation_batch_size
        if stored >= size or self.settings.imitation_oversample:
            return self.replay.sample(size, self.random, self.beta)
        indices, weight = self.replay.sample(stored, self.random, self.beta)
        padding = size - stored
        return torch.cat([indices, indices[:1].expand(padding)]), F.pad(weight, (0, padding))

    def store_episodes(self, rollout: Rollout) -> None:
        """Store every step. It can be drawn once its episode has ended and its return is known.

        Returns are kept in the env's units, because the scale of normalised rewards drifts.
        """
        storage = self.replay.storage
        gamma = self.settings.gamma
        self.replay.add(rollout, ready=False)
        for step, env, indices in ended_episodes(storage, rollout):
            reward = storage.read("reward", indices).flatten()
            if self.settings.only_rewarded and not (reward > 0).any():
                continue
            self.counters["train/episodes_stored"].add_(1)
            self.counters["train/best_return"].clamp_(min=reward.sum())
            if not rollout.terminated[step, env, 0]:
                last_observation = take(rollout.next_observation, (step, env, None, None))
                last_value = self.network(last_observation, {}).value / self.normalize_reward.scale()
                reward[-1] += gamma * last_value.squeeze()
            returns = discounted_sum(reward, torch.full_like(reward, gamma))
            self.replay.labels["return"][indices] = returns.to(storage.device)
            self.priorities.admit(indices)

    def imitation_loss(
        self, observation: Tensors, action: Tensor, returns: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensors]:
        """Σ w [−Â log π(a|s) − c₁ m H(π) + c₂ Huber((R − V)₊)] / max(Σm, 64), where m = 1[R > V]

        `observation` and `action` are [batch, 1 agent, ...], and `returns` and `weight` are [batch].
        """
        settings = self.settings
        policy, value, *_ = self.network(take(observation, None), {})
        gap = (returns - value.flatten()).relu()
        advantage = gap.detach().clamp(max=settings.advantage_clip or torch.inf)
        valid = (gap > 0) & (weight > 0)
        weight = weight / valid.sum().clamp(min=MIN_VALID)

        policy_loss = (weight * -advantage * policy.log_prob(action[None]).flatten()).sum()
        entropy = (weight * valid * policy.entropy().flatten()).sum()
        value_loss = (weight * _huber(gap, settings.advantage_clip)).sum()
        loss = policy_loss - settings.imitation_entropy_coef * entropy + settings.imitation_value_coef * value_loss
        return loss, {
            "loss/imitation_actor": policy_loss,
            "loss/imitation_critic": value_loss,
            "train/valid_samples": valid.sum().float(),
            "advantage": advantage,
        }


def _huber(error: Tensor, delta: float | None) -> Tensor:
    return F.huber_loss(error, torch.zeros_like(error), reduction="none", delta=delta) if delta else 0.5 * error**2
