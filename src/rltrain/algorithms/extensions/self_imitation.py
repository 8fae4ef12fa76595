"""Self-imitation learning (Oh et al. 2018): an actor-critic also imitates past steps that beat its value estimate."""

from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from rltrain.algorithms.on_policy.base import OnPolicy, OnPolicySettings
from rltrain.algorithms.settings import (
    AlgorithmSettings,
    ExtensionKeys,
    final_key,
    schedule_key,
)
from rltrain.data.replay.priorities import Priorities
from rltrain.data.replay.ring import Columns
from rltrain.data.replay.samplers import ended_episodes
from rltrain.data.rollout import Rollout
from rltrain.errors import InputError
from rltrain.maths.returns import discounted_sum
from rltrain.maths.trees import Tensors, take
from rltrain.networks.settings import NetworkSettings
from rltrain.schema import Count, Fraction, NonNegative, Positive, ScheduleKind, Whole, key
from rltrain.spaces.agents import Spaces

# The loss is divided by at least this many samples, so that a few valid ones cannot cause a full-sized step.
MIN_VALID = 64

_ON = "imitation_updates"
_PRIORITIES = (_ON, "priority_alpha")


class SILKeys(ExtensionKeys):
    imitation_updates: Whole = key(4, "The self-imitation gradient steps after each on-policy update.")
    buffer_size: Count = key(100_000, "The number of env steps that the replay buffer keeps.", needs=_ON)
    imitation_batch_size: Count = key(512, "The number of env steps in a self-imitation batch.", needs=_ON)
    imitation_entropy_coef: NonNegative = key(0.01, "The weight of the entropy bonus in self-imitation.", needs=_ON)
    imitation_value_coef: NonNegative = key(0.005, "The weight of the critic's loss in self-imitation.", needs=_ON)
    advantage_clip: Positive | None = key(1.0, "The return minus the value is clipped to this, unless null.", needs=_ON)
    only_rewarded: bool = key(False, "Whether only episodes with a positive reward are imitated.", needs=_ON)
    priority_alpha: Fraction = key(0.6, "The exponent of priorities. With 0, sampling is uniform.", needs=_ON)
    priority_beta: Fraction = key(0.1, "The exponent of importance weights. 1 removes all bias.", needs=_PRIORITIES)
    priority_beta_schedule: ScheduleKind = schedule_key("priority_beta", "constant", needs=_PRIORITIES)
    priority_beta_final: Fraction | None = final_key("priority_beta", 1.0, needs=_PRIORITIES)

    data_parallel: ClassVar = False

    @classmethod
    def why_not_for(cls, schema: type[AlgorithmSettings]) -> str | None:
        return None if issubclass(schema, OnPolicySettings) else "is for on-policy actor-critics, such as a2c and ppo"

    def replay_columns(self, spaces: Spaces) -> Columns:
        return super().replay_columns(spaces) | {"return": ((), torch.float32)}

    def incompatibility(self, spaces: Spaces) -> str | None:
        return "it takes one agent" if spaces.num_agents > 1 else super().incompatibility(spaces)

    def check(self, spaces: Spaces, network: NetworkSettings, num_envs: int) -> None:
        if self.changes_reward:
            raise InputError("self-imitation stores the env's returns, which GAIL or a bonus changes. Leave one out.")
        self.refuse_recurrence(network)
        self.check_replay(self.buffer_size, spaces, network, num_envs)
        super().check(spaces, network, num_envs)

    def expected_updates(self, total_steps: int, num_envs: int) -> float:
        rollouts = total_steps / (self.horizon * num_envs)
        return super().expected_updates(total_steps, num_envs) + self.imitation_updates * rollouts


class SelfImitation:
    def __init__(self, algorithm: OnPolicy) -> None:
        assert isinstance(algorithm.settings, SILKeys)
        self.algorithm = algorithm
        self.settings = algorithm.settings
        self.beta = algorithm.schedule("priority_beta")
        self.imitate = algorithm.gradient_step(self.imitation_loss, algorithm.optimizer, "imitation")
        self.episodes_stored = algorithm.counters["train/episodes_stored"] = torch.zeros(())
        self.best_return = algorithm.counters["train/best_return"] = torch.tensor(-torch.inf)
        if algorithm.context.training:
            self.replay = algorithm.build_replay(self.settings.buffer_size, self.settings.priority_alpha)

    @property
    def priorities(self) -> Priorities:
        assert self.replay.priorities is not None
        return self.replay.priorities

    def before_update(self, rollout: Rollout) -> None:
        """Store every step. It can be drawn once its episode has ended, and its return is known.

        Returns are kept in the env's units, because the scale of normalised rewards drifts.
        """
        algorithm = self.algorithm
        storage = self.replay.storage
        gamma = self.settings.gamma
        self.replay.add(rollout, ready=False)
        for step, env, indices in ended_episodes(storage, rollout):
            reward = storage.read("reward", indices).flatten()
            if self.settings.only_rewarded and not (reward > 0).any():
                continue
            self.episodes_stored.add_(1)
            self.best_return.clamp_(min=reward.sum())
            if not rollout.terminated[step, env, 0]:
                last_observation = take(rollout.next_observation, (step, env, None, None))
                last_value = algorithm.network(last_observation, {}).value / algorithm.normalize_reward.scale()
                reward[-1] += gamma * last_value.squeeze()
            returns = discounted_sum(reward, torch.full_like(reward, gamma))
            self.replay.columns["return"][indices] = returns.to(storage.device)
            self.priorities.admit(indices)

    def after_update(self) -> Tensors:
        storage = self.replay.storage
        stored = self.priorities.tree.levels[0].count_nonzero()
        drawable = int(stored)
        for _ in range(self.settings.imitation_updates if drawable else 0):
            indices, weight = self.sample(drawable)
            returns = self.replay.columns["return"][indices].to(weight.device) * self.algorithm.normalize_reward.scale()
            outputs = self.imitate(storage.observations(indices), storage.read("action", indices), returns, weight)
            self.priorities.update(indices, outputs["advantage"])
        return {"train/steps_stored": stored}

    def sample(self, stored: int) -> tuple[Tensor, Tensor]:
        """Return indices and importance weights, both [batch]. At most `stored` are drawn, and the rest weigh 0."""
        size = self.settings.imitation_batch_size
        indices, weight = self.replay.sample(min(size, stored), self.algorithm.random, self.beta)
        padding = size - len(indices)
        return torch.cat([indices, indices[:1].expand(padding)]), F.pad(weight, (0, padding))

    def imitation_loss(
        self, observation: Tensors, action: Tensor, returns: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensors]:
        """Return Σ w [−Â log π(a|s) − c₁ m H(π) + c₂ Huber((R − V)₊)] / max(Σm, 64), where m = 1[R > V].

        `observation` and `action` are [batch, 1 agent, ...], and `returns` and `weight` are [batch].
        """
        settings = self.settings
        policy, value, *_ = self.algorithm.network(take(observation, None), {})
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
