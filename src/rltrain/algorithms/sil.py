"""Self-imitation learning: Oh et al. 2018. A2C, plus imitation of its own past steps that beat the value estimate."""

import torch
from torch import Tensor
from torch.nn import functional as F

from rltrain.algorithms.a2c import A2C
from rltrain.algorithms.base import Context
from rltrain.algorithms.on_policy import OnPolicySettings
from rltrain.maths.returns import discounted_sum
from rltrain.maths.trees import Tensors, take
from rltrain.networks.settings import NetworkSettings
from rltrain.replay.buffer import Replay
from rltrain.replay.rollout import Rollout
from rltrain.schema import Count, Fraction, NonNegative, Positive, ScheduleKind, Whole
from rltrain.spaces.agents import Spaces

# Dividing by the count of valid samples alone would let a handful of them take a full-sized step.
MIN_VALID = 64


class SILSettings(OnPolicySettings):
    buffer_size: Count
    imitation_updates: Whole
    imitation_batch_size: Count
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

    def incompatibility(self, spaces: Spaces) -> str | None:
        return "it takes one agent" if spaces.num_agents > 1 else None

    def check(self, spaces: Spaces, network: NetworkSettings, num_envs: int) -> None:
        self.check_replay(self.buffer_size, spaces, network, num_envs)
        super().check(spaces, network, num_envs)

    def expected_updates(self, total_steps: int, num_envs: int) -> float:
        return (1 + self.imitation_updates) * super().expected_updates(total_steps, num_envs)


class SIL(A2C):
    settings: SILSettings
    replay: Replay

    def __init__(self, settings: SILSettings, context: Context) -> None:
        super().__init__(settings, context)
        size = settings.buffer_size if context.training else context.num_envs
        self.replay = Replay(self.spaces, size, context.num_envs, context.device, settings.priority_alpha, ("return",))
        self.beta = self.schedule("priority_beta")
        self.imitate = self.gradient_step(self.imitation_loss, self.optimizer, "imitation")
        self.counters = {"train/episodes_stored": torch.zeros(()), "train/best_return": torch.tensor(-torch.inf)}

    def update(self, rollout: Rollout) -> Tensors:
        self.store_episodes(rollout)
        metrics = super().update(rollout)
        assert self.replay.priorities is not None
        stored = self.replay.priorities.levels[0].count_nonzero()
        for _ in range(self.settings.imitation_updates if stored else 0):
            indices, weight = self.replay.draw(self.settings.imitation_batch_size, self.random, self.beta)
            action = self.replay.read("action", indices)
            returns = self.replay.read("return", indices) * self.normalize_reward.scale()
            advantage = self.imitate(self.replay.observations(indices), action, returns, weight)["advantage"]
            self.replay.prioritize(indices, advantage)
        return metrics | {"train/steps_stored": stored}

    def store_episodes(self, rollout: Rollout) -> None:
        """Store every step. It can be drawn once its episode has ended and its return is known."""
        replay, gamma, first = self.replay, self.settings.gamma, self.replay.steps.written
        replay.add(rollout, ready=False)
        for step, env in rollout.done[..., 0].nonzero().tolist():
            indices = replay.episode_ending_at(first + step * replay.num_envs + env)
            raw = replay.read("reward", indices)
            if self.settings.only_rewarded and not (raw > 0).any():
                continue
            reward = self.normalize_reward(raw).clone()
            if not rollout.terminated[step, env, 0]:
                reward[-1] += (
                    gamma * self.network(take(rollout.next_observation, (step, env, None, None)), {}).value.squeeze()
                )
            # Kept in the env's units, because the scale of normalised rewards drifts.
            returns = discounted_sum(reward, torch.full_like(reward, gamma)) / self.normalize_reward.scale()
            replay.notes["return"][indices] = returns.to(replay.home)
            replay.release(indices)
            self.counters["train/episodes_stored"].add_(1)
            self.counters["train/best_return"].clamp_(min=raw.sum())

    def imitation_loss(
        self, observation: Tensors, action: Tensor, returns: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensors]:
        """Σ w [−Â log π(a|s) − c₁ m H(π) + c₂ Huber((R − V)₊)] / max(Σm, 64), where m = 1[R > V]"""
        settings, as_sequence = self.settings, (None, slice(None), None)
        policy, value, _ = self.network(take(observation, as_sequence), {})
        gap = (returns - value.flatten()).relu()
        advantage, valid = gap.detach().clamp(max=settings.advantage_clip or torch.inf), gap > 0
        weight = weight / valid.sum().clamp(min=MIN_VALID)

        policy_loss = (weight * -advantage * policy.log_prob(action[as_sequence]).flatten()).sum()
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
