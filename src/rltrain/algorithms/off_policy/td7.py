"""TD7: Fujimoto et al. 2023. TD3, with learned embeddings, loss-adjusted priorities and policy checkpoints.

Actions are in [-1, 1] here.
"""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from rltrain.algorithms.base import Context
from rltrain.algorithms.extensions.action_bounds import TANH_SATURATION, ActionBounds
from rltrain.algorithms.off_policy.base import OffPolicy
from rltrain.algorithms.off_policy.td3 import DeterministicActorSettings
from rltrain.data.replay.samplers import Transitions, ended_episodes
from rltrain.data.rollout import Rollout
from rltrain.maths.distributions import Gaussian
from rltrain.maths.trees import Tensors
from rltrain.networks.sale import Actor, Embeddings, TwinCritics
from rltrain.networks.targets import copy_weights, frozen_copy
from rltrain.runtime.randomness import Random
from rltrain.schema import Count, Fraction, ScheduleKind, Whole, key

# An env whose episodes never end would never be assessed, so this many steps count as one successful episode.
LONGEST_EPISODE = 10_000
NO_TARGET_YET = 1e8


class TD7Settings(DeterministicActorSettings):
    warmup_steps: Whole = 25_000
    tau: Fraction = 1.0
    prioritized: bool = key(
        True,
        "Whether steps with large errors are replayed more often. Errors below 1 count as 1 (loss-adjusted replay).",
    )
    priority_alpha: Fraction = 0.4
    priority_beta: Fraction = 0.0
    priority_beta_schedule: ScheduleKind = "constant"
    embedding_size: Annotated[Count, Field(le=8192)] = key(256, "The width of the state and state-action embeddings.")
    target_every: Count = key(250, "The targets and the fixed embeddings move after this many env steps' updates.")
    policy_checkpoints: bool = key(
        True, "Whether updates wait for episodes to end, and evaluation uses the policy whose worst return was best."
    )
    assessment_episodes: Count = key(
        20, "The episodes that a policy must pass to become the policy checkpoint.", needs="policy_checkpoints"
    )
    assessment_after: Whole = key(
        750_000, "Until this many env steps, one episode is enough to assess a policy.", needs="policy_checkpoints"
    )
    record_discount: Fraction = key(
        0.9, "The return to beat is multiplied by this once, at assessment_after.", needs="policy_checkpoints"
    )

    replays_sequences = False


class TD7(OffPolicy):
    settings: TD7Settings
    target_range: Tensor  # the minimum and maximum of all value targets so far
    clip_range: Tensor  # the same, as of the last update of the target networks
    record: Tensor
    worst: Tensor
    assessed: Tensor
    waiting: Tensor

    def __init__(self, settings: TD7Settings, context: Context) -> None:
        super().__init__(settings, context)
        networks = context.networks
        self.embeddings = Embeddings(networks, settings.embedding_size)
        self.actor = Actor(networks, settings.embedding_size)
        self.critics = TwinCritics(networks, settings.embedding_size)
        # The actor and critics read embeddings that are fixed between target updates. Their targets read older ones.
        self.fixed_embeddings = frozen_copy(self.embeddings)
        self.target_embeddings = frozen_copy(self.embeddings)
        self.target_actor = self.target_of(self.actor)
        self.target_critics = self.target_of(self.critics)
        self.register_buffer("target_range", torch.tensor([NO_TARGET_YET, -NO_TARGET_YET]))
        self.register_buffer("clip_range", torch.zeros(2))
        if settings.policy_checkpoints:
            self.checkpoint_actor = frozen_copy(self.actor)
            self.checkpoint_embeddings = frozen_copy(self.embeddings)
            self.record = torch.tensor(-math.inf, device="cpu")  # the checkpoint's worst return
            self.worst = torch.tensor(math.inf, device="cpu")  # the worst return of the policy under assessment
            self.assessed = torch.tensor(0, device="cpu")  # how many episodes that policy has played
            self.waiting = torch.tensor(0, device="cpu")  # how many updates are postponed until its assessment ends
            self.counters = {
                "train/checkpoint_return": self.record,
                "train/assessed_return": self.worst,
                "train/assessed_episodes": self.assessed,
                "train/waiting_updates": self.waiting,
            }
        self.embedding_step = self.gradient_step(
            self.embedding_loss, self.optimize(self.embeddings.parameters()), "embedding"
        )
        self.critic_step = self.gradient_step(self.critic_loss, self.optimize(self.critics.parameters()), "critic")
        self.actor_step = self.gradient_step(self.actor_loss, self.optimize(self.actor.parameters()), "actor")
        if settings.bounds_coef:
            self.extensions.loss_terms.append(ActionBounds(settings.bounds_coef, TANH_SATURATION))

    def noise(self, random: Random, steps: int, num_envs: int) -> Tensor:
        return random.normal(steps, num_envs, 1, self.spaces.action_size)

    def act(self, observation: Tensors, state: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        if noise is None and self.settings.policy_checkpoints:
            return self.checkpoint_actor(observation, self.checkpoint_embeddings.state(observation)), state
        action = self.actor(observation, self.fixed_embeddings.state(observation))
        if noise is None:
            return action, state
        return self.unless_warming_up((action + self.settings.noise_sigma * noise).clamp(-1, 1), noise), state

    def distribution(self, observation: Tensors, state: Tensors) -> Gaussian:
        return self.with_gaussian_noise(observation, state, self.settings.noise_sigma)

    def action_value(self, observation: Tensors, action: Tensor) -> Tensor:
        zs = self.fixed_embeddings.state(observation)
        return self.critics(observation, action, zs, self.fixed_embeddings.state_action(zs, action)).amin(1)

    def due_updates(self, rollout: Rollout) -> range:
        """Return the updates to take. With policy checkpoints, they wait until the policy's assessment ends."""
        due = super().due_updates(rollout)
        if not self.settings.policy_checkpoints:
            return due
        waiting = int(self.waiting.add_(len(due)))
        if not self.assess(rollout):
            return range(0)
        self.waiting.zero_()
        self.assessed.zero_()
        self.worst.fill_(math.inf)
        return range(due.stop - waiting, due.stop)

    def assess(self, rollout: Rollout) -> bool:
        """Return whether the assessment is over. If its worst return reaches the record, save the policy."""
        settings = self.settings
        storage = self.replay.storage
        for _, _, indices in ended_episodes(storage, rollout):
            self.worst.clamp_(max=storage.read("reward", indices).sum().item())
            self.assessed.add_(1)
        steps_after = self.steps + rollout.count_transitions()
        if self.steps < settings.assessment_after <= steps_after and self.record.isfinite():
            self.record.sub_((1 - settings.record_discount) * self.record.abs())
        if self.worst < self.record:
            return True
        needed = settings.assessment_episodes if steps_after >= settings.assessment_after else 1
        patience = max(needed, storage.num_envs) * LONGEST_EPISODE * settings.updates_per_step
        if self.assessed < needed and self.waiting < patience:
            return False
        if self.assessed:
            self.record.copy_(self.worst)
        copy_weights(self.checkpoint_actor, self.actor)
        copy_weights(self.checkpoint_embeddings, self.fixed_embeddings)
        return True

    def learn(self, batch: Transitions, number: int) -> Tensor:
        settings = self.settings
        self.embedding_step(batch.observation, batch.action, batch.next_observation)
        priority = self.critic_step(batch, self.random.normal(*batch.action.shape))["priority"]
        if (number + 1) % settings.actor_delay == 0:
            self.actor_step(batch.observation)
        if (number + 1) % max(1, round(settings.target_every * settings.updates_per_step)) == 0:
            self.update_targets()
        return priority

    def update_targets(self) -> None:
        super().update_targets()
        copy_weights(self.target_embeddings, self.fixed_embeddings)
        copy_weights(self.fixed_embeddings, self.embeddings)
        self.clip_range.copy_(self.target_range)
        if self.replay.priorities:
            self.replay.priorities.reset_highest()

    def embedding_loss(self, observation: Tensors, action: Tensor, next_observation: Tensors) -> tuple[Tensor, Tensors]:
        """Return the embeddings' prediction error, (g(zˢ, a) − sg(zˢ′))²."""
        with torch.no_grad():
            next_zs = self.embeddings.state(next_observation)
        loss = F.mse_loss(self.embeddings.state_action(self.embeddings.state(observation), action), next_zs)
        return loss, {"loss/embedding": loss}

    def critic_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        """Return Huber(Qᵢ(s, a) − r − γ clip(minᵢ Qᵢ′(s′, π′(s′) + clipped noise))). `noise` is shaped like actions."""
        settings = self.settings
        with torch.no_grad():
            next_zs = self.target_embeddings.state(batch.next_observation)
            smoothing = (settings.target_noise * noise).clamp(-settings.target_noise_clip, settings.target_noise_clip)
            next_action = (self.target_actor(batch.next_observation, next_zs) + smoothing).clamp(-1, 1)
            next_zsa = self.target_embeddings.state_action(next_zs, next_action)
            next_q = self.target_critics(batch.next_observation, next_action, next_zs, next_zsa).amin(1)
            target = batch.reward + batch.discount * next_q.clamp(self.clip_range[0], self.clip_range[1])
            so_far = self.target_range
            so_far.copy_(torch.stack([so_far[0].minimum(target.min()), so_far[1].maximum(target.max())]))
            zs = self.fixed_embeddings.state(batch.observation)
            zsa = self.fixed_embeddings.state_action(zs, batch.action)
        q = self.critics(batch.observation, batch.action, zs, zsa)
        target = target[:, None].expand_as(q)
        loss = (batch.weight * F.huber_loss(q, target, reduction="none").sum(1)).mean()
        # Errors in the Huber loss's quadratic part all get the same priority, which leaves the fit unbiased there.
        priority = (q - target).abs().amax(1).clamp(min=1)
        return loss, {"loss/critic": loss, "train/mean_q": q, "priority": priority}

    def actor_loss(self, observation: Tensors) -> tuple[Tensor, Tensors]:
        """Return −meanᵢ Qᵢ(s, π(s)). The gradient reaches the action through zˢᵃ too."""
        zs = self.fixed_embeddings.state(observation)
        output = self.actor.before_tanh(observation, zs)
        action = output.tanh()
        loss = -self.critics(observation, action, zs, self.fixed_embeddings.state_action(zs, action)).mean()
        return self.with_loss_terms(loss, {"loss/actor": loss}, observation, output)
