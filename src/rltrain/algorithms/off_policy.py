"""What DQN, TD3 and SAC share: a replay buffer, a warm-up, a pace of updates, and target networks."""

import copy
import math
from typing import ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.algorithms.base import Algorithm, AlgorithmSettings, Context
from rltrain.engine.optimizer import Optimizer
from rltrain.errors import InputError
from rltrain.maths.trees import Tensors
from rltrain.networks.settings import NetworkSettings
from rltrain.replay.buffer import Replay, Transitions
from rltrain.replay.rollout import Rollout
from rltrain.schema import Count, Fraction, Positive, ScheduleKind, Whole
from rltrain.spaces.actions import ContinuousPart
from rltrain.spaces.agents import Spaces

Network = TypeVar("Network", bound=nn.Module)


class OffPolicySettings(AlgorithmSettings):
    batch_size: Count
    buffer_size: Count
    warmup_steps: Whole
    updates_per_step: Positive
    tau: Fraction
    n_step: Count
    prioritized: bool
    priority_alpha: Fraction
    priority_beta: Fraction
    priority_beta_schedule: ScheduleKind
    priority_beta_final: Fraction | None

    default_num_envs = 1
    takes_box: ClassVar[bool] = False
    takes_discrete: ClassVar[bool] = False
    switches: ClassVar = {
        "prioritized": ("priority_alpha", "priority_beta", "priority_beta_schedule", "priority_beta_final")
    }

    def incompatibility(self, spaces: Spaces) -> str | None:
        if spaces.num_agents > 1:
            return "it takes one agent"
        fits = self.takes_box if spaces.continuous else self.takes_discrete and spaces.action_size == 1
        if not fits:
            return f"it takes {self.takes.partition(';')[0]}"
        codec = spaces.actions[0]
        if isinstance(codec, ContinuousPart) and not codec.bounded.all():
            index = np.argmin(codec.bounded)
            return (
                f"it scales actions to their bounds, and dimension {index} has none ({codec.low[index]:g} to "
                f"{codec.high[index]:g}). Give the action space finite bounds"
            )
        return None

    def check(self, spaces: Spaces, network: NetworkSettings, num_envs: int) -> None:
        self.check_replay(self.buffer_size, spaces, network, num_envs)
        if self.tau == 0:
            raise InputError("algo.tau=0 would never move the target network. Use a value above 0; 1 copies it.")

    def warnings(self, total_steps: int) -> list[str]:
        if total_steps > self.warmup_steps:
            return []
        return [f"nothing is learned within algo.warmup_steps={self.warmup_steps}. Lower it, or raise total_steps."]

    def extensions(self) -> list[str]:
        return ["prioritized"] * self.prioritized + [f"{self.n_step}-step"] * (self.n_step > 1)

    def default_layers(self, has_cnn: bool) -> tuple[list[int], str]:
        return [256, 256], "relu"

    def expected_updates(self, total_steps: int, num_envs: int) -> float:
        return max(0, total_steps - self.warmup_steps) * self.updates_per_step


class OffPolicy(Algorithm):
    settings: OffPolicySettings
    replay: Replay

    def __init__(self, settings: OffPolicySettings, context: Context) -> None:
        super().__init__(settings, context)
        size = settings.buffer_size if context.training else context.num_envs
        exponent = settings.priority_alpha if settings.prioritized else None
        self.replay = Replay(self.spaces, size, context.num_envs, context.device, exponent)
        self.beta = self.schedule("priority_beta") if settings.prioritized else 1.0
        # Gathering vectors is many small operations. Images are a few large ones, which compiling does not speed up.
        is_small = not self.replay.frames and self.replay.home == context.device
        self.gather = context.compiler(self._gather) if is_small else self._gather
        self.warming_up = torch.tensor(False)  # while true, exploring actions are uniformly random
        self.target_parameters: list[Tensor] = []
        self.online_parameters: list[Tensor] = []

    def advance(self, steps: int, total_steps: int) -> None:
        super().advance(steps, total_steps)
        self.warming_up.fill_(self.context.training and steps < self.settings.warmup_steps)

    def target_of(self, network: Network) -> Network:
        """A frozen copy, which `update_targets` moves toward `network`."""
        target = copy.deepcopy(network).requires_grad_(False)
        self.target_parameters += target.parameters()
        self.online_parameters += network.parameters()
        return target

    def optimize_critic(self, critics: nn.Module, critic_lr: float | None) -> Optimizer:
        """At `critic_lr` where that is set, on the schedule of `lr`."""
        factors = dict.fromkeys(critics.parameters(), critic_lr / self.settings.lr) if critic_lr else None
        return self.optimize(critics.parameters(), rate_factors=factors)

    def update_targets(self) -> None:
        """θ′ ← θ′ + τ(θ − θ′)"""
        torch._foreach_lerp_(self.target_parameters, self.online_parameters, self.settings.tau)

    def update(self, rollout: Rollout) -> Tensors:
        settings, replay = self.settings, self.replay
        replay.add(rollout)
        # A run resumed without its replay refills it before it learns again.
        if replay.steps.written >= min(settings.warmup_steps, replay.capacity):
            for number in range(self._updates_by(self.steps), self._updates_by(self.steps + rollout.reward.numel())):
                indices, weight = replay.draw(settings.batch_size, self.random, self.beta)
                replay.prioritize(indices, self.learn(self.gather(indices, weight), number))
        return {}

    def _gather(self, indices: Tensor, weight: Tensor) -> Transitions:
        return self.replay.transitions(
            indices, weight, self.settings.gamma, self.settings.n_step, self.normalize_reward
        )

    def _updates_by(self, steps: int) -> int:
        """The count follows from the env steps alone, so neither `num_envs` nor a resume can change it."""
        return math.floor(max(0, steps - self.settings.warmup_steps) * self.settings.updates_per_step + 1e-6)

    def learn(self, batch: Transitions, number: int) -> Tensor:
        """Take the update with this number, counted from 0. Returns each sample's error, for its priority."""
        raise NotImplementedError


def allowed_actions(observation: Tensors) -> Tensor | None:
    """[..., actions] for a Discrete space with a mask."""
    return observation["mask"].squeeze(-2) if "mask" in observation else None


def critic_regression(q: Tensor, target: Tensor, batch: Transitions) -> tuple[Tensor, Tensors]:
    """The importance-weighted squared error of each critic's `q` [batch, critics], summed over the critics."""
    error = q - target[:, None]
    loss = (batch.weight * (error**2).sum(1)).mean()
    return loss, {"loss/critic": loss, "train/mean_q": q, "error": error.abs().mean(1)}
