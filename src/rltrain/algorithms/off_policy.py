"""What DQN, TD3 and SAC share: a replay buffer, a warm-up, a pace of updates, and target networks."""

import copy
import math
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.algorithms.base import BETA_KEYS, Algorithm, AlgorithmSettings, Context
from rltrain.engine.optimizer import Optimizer
from rltrain.errors import InputError
from rltrain.maths.trees import Tensors
from rltrain.networks.custom_encoder import CustomEncoder
from rltrain.networks.encoders import Encoder
from rltrain.networks.settings import NetworkSettings
from rltrain.replay.buffer import ReplayBuffer
from rltrain.replay.hindsight import HindsightSampler, check_goals
from rltrain.replay.rollout import Rollout
from rltrain.replay.samplers import NStepSampler, Transitions
from rltrain.schema import Count, Fraction, Positive, ScheduleKind, Whole
from rltrain.spaces.actions import ContinuousPart
from rltrain.spaces.agents import Spaces

Network = TypeVar("Network", bound=nn.Module)


class OffPolicySettings(AlgorithmSettings):
    batch_size: Count
    buffer_size: Count
    warmup_steps: Whole
    random_steps: Whole | None
    updates_per_step: Positive
    tau: Fraction
    n_step: Count
    her: bool
    her_goals: Count
    prioritized: bool
    priority_alpha: Fraction
    priority_beta: Fraction
    priority_beta_schedule: ScheduleKind
    priority_beta_final: Fraction | None

    default_num_envs = 1
    takes_box: ClassVar[bool] = False
    takes_discrete: ClassVar[bool] = False
    switches: ClassVar = {
        "prioritized": ("priority_alpha", *BETA_KEYS),
        "priority_alpha": BETA_KEYS,
        "her": ("her_goals",),
    }

    def env_requests(self) -> dict[str, Any]:
        return {"info_keys": ("is_success",)} if self.her else {}

    def needs_goals(self) -> bool:
        return self.her

    def incompatibility(self, spaces: Spaces) -> str | None:
        if spaces.num_agents > 1:
            return "it takes one agent"
        part, *others = spaces.actions[0].parts
        fits = self.takes_box if spaces.continuous else self.takes_discrete and part.size == 1
        if others or not fits:
            return f"it takes {self.takes.partition(';')[0]}"
        if isinstance(part, ContinuousPart) and not part.bounded.all():
            index = np.argmin(part.bounded)
            return (
                f"it scales actions to their bounds, and dimension {index} has none ({part.low[index]:g} to "
                f"{part.high[index]:g}). Give the action space finite bounds, or set env.action_bound"
            )
        return None

    def check(self, spaces: Spaces, network: NetworkSettings, num_envs: int) -> None:
        self.check_replay(self.buffer_size, spaces, network, num_envs)
        if self.tau == 0:
            raise InputError("algo.tau=0 would never move the target network. Use a value above 0; 1 copies it.")
        if self.her:
            check_goals(spaces)

    def warnings(self, total_steps: int, network: NetworkSettings, num_envs: int) -> list[str]:
        if total_steps > self.warmup_steps:
            return []
        return [f"nothing is learned within algo.warmup_steps={self.warmup_steps}. Lower it, or raise total_steps."]

    def extensions(self) -> list[str]:
        return (
            ["hindsight"] * self.her + ["prioritized"] * self.prioritized + [f"{self.n_step}-step"] * (self.n_step > 1)
        )

    def default_layers(self, has_cnn: bool) -> tuple[list[int], str]:
        return [256, 256], "relu"

    def expected_updates(self, total_steps: int, num_envs: int) -> float:
        return max(0, total_steps - self.warmup_steps) * self.updates_per_step


class OffPolicy(Algorithm):
    settings: OffPolicySettings
    replay: ReplayBuffer

    def __init__(self, settings: OffPolicySettings, context: Context) -> None:
        super().__init__(settings, context)
        priority_alpha = settings.priority_alpha if settings.prioritized else None
        self.replay = self.replay_buffer(settings.buffer_size, priority_alpha)
        self.beta = self.schedule("priority_beta") if settings.prioritized else 1.0
        storage = self.replay.storage
        sampler = NStepSampler(storage, settings.gamma, settings.n_step, self.normalize_reward)
        # Gathering vectors is many small operations. Images are a few large ones, which compiling does not speed up.
        is_small = not storage.frames and storage.device == context.device
        self.gather = context.compiler(sampler) if is_small else sampler
        self.hindsight = None
        if context.goals:
            n_step = settings.gamma, settings.n_step, self.normalize_reward
            self.gather = self.hindsight = HindsightSampler(
                storage, context.goals, settings.her_goals, *n_step, self.random
            )
            self.replay.sampler_state = self.hindsight.state
        self.warming_up = torch.tensor(False)  # while true, exploring actions are uniformly random
        # Pairs of a target network's tensor and the online one's.
        self.averaged: list[tuple[Tensor, Tensor]] = []
        self.copied: list[tuple[Tensor, Tensor]] = []

    def advance(self, steps: int, total_steps: int) -> None:
        super().advance(steps, total_steps)
        settings = self.settings
        random_steps = settings.warmup_steps if settings.random_steps is None else settings.random_steps
        self.warming_up.fill_(self.context.training and steps < random_steps)

    def target_of(self, network: Network, buffers: Literal["copy", "average"] = "copy") -> Network:
        """A frozen copy, which `update_targets` moves toward `network`.

        `buffers` says how running statistics follow: at once, or as the weights do. Counts are always copied.
        """
        target = copy.deepcopy(network).requires_grad_(False)
        self.averaged += zip(target.parameters(), network.parameters())
        for pair in zip(target.buffers(), network.buffers()):
            is_averaged = buffers == "average" and pair[0].is_floating_point()
            (self.averaged if is_averaged else self.copied).append(pair)
        return target

    def optimize_critic(self, critics: nn.Module, lr: float | None, max_grad_norm: float | None) -> Optimizer:
        """With the critics' own rate and clip, where those are set. The rate follows the schedule of `algo.lr`."""
        factors = dict.fromkeys(critics.parameters(), lr / self.settings.lr) if lr else None
        max_grad_norm = max_grad_norm or self.settings.max_grad_norm
        return self.optimize(critics.parameters(), rate_factors=factors, max_grad_norm=max_grad_norm)

    def own_actor_encoder(self) -> Encoder | CustomEncoder | None:
        """For an actor that reads other keys than its critics. Any other reads their encoder's features."""
        networks = self.context.networks
        return networks.encoder(keys=networks.actor_keys) if networks.is_asymmetric else None

    def update_targets(self) -> None:
        """θ′ ← θ′ + τ(θ − θ′)"""
        target, online = zip(*self.averaged)
        torch._foreach_lerp_(target, online, self.settings.tau)
        for target_buffer, online_buffer in self.copied:
            target_buffer.copy_(online_buffer)

    def update(self, rollout: Rollout) -> Tensors:
        settings = self.settings
        replay = self.replay
        replay.add(rollout)
        if self.hindsight:
            self.hindsight.add(rollout)
        # A run resumed without its replay refills it before it learns again.
        if replay.storage.written < min(settings.warmup_steps, replay.storage.capacity):
            return {}
        steps_after = self.steps + rollout.count_transitions()
        for number in range(self._updates_by(self.steps), self._updates_by(steps_after)):
            indices, weight = replay.sample(settings.batch_size, self.random, self.beta)
            td_error = self.learn(self.gather(indices, weight), number)
            replay.update_priorities(indices, td_error)
        return {}

    def _updates_by(self, steps: int) -> int:
        """The count follows from the env steps alone, so neither `num_envs` nor a resume can change it."""
        return math.floor(max(0, steps - self.settings.warmup_steps) * self.settings.updates_per_step + 1e-6)

    def learn(self, batch: Transitions, number: int) -> Tensor:
        """Take the update with this number, counted from 0. Returns the errors [batch], for the priorities."""
        raise NotImplementedError


def allowed_actions(observation: Tensors) -> Tensor | None:
    """[..., actions] for a Discrete space with a mask."""
    return observation["mask"].squeeze(-2) if "mask" in observation else None


def critic_regression(q: Tensor, target: Tensor, batch: Transitions) -> tuple[Tensor, Tensors]:
    """The importance-weighted squared error of `q` [batch, critics] from `target` [batch], summed over the critics."""
    error = q - target[:, None]
    loss = (batch.weight * (error**2).sum(1)).mean()
    return loss, {"loss/critic": loss, "train/mean_q": q, "error": error.abs().mean(1)}
