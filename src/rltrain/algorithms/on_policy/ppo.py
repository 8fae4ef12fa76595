"""Proximal policy optimisation: Schulman et al. 2017.

With several agents it is IPPO (`critic: own`) or MAPPO (a central critic), of Yu et al. 2022.
"""

from typing import Literal

import torch
from torch import Tensor

from rltrain.algorithms.base import Context
from rltrain.algorithms.extensions.action_bounds import BEYOND_CLIP, ActionBounds
from rltrain.algorithms.on_policy.base import OnPolicy, OnPolicySettings, Samples
from rltrain.algorithms.settings import final_key, schedule_key
from rltrain.data.rollout import Rollout
from rltrain.maths.schedules import adapt_rate
from rltrain.maths.trees import Tensors, take
from rltrain.schema import Count, NonNegative, Positive, ScheduleKind, key


class PPOSettings(OnPolicySettings):
    lr_schedule: ScheduleKind | Literal["adaptive"] = key(  # type: ignore[assignment]
        "constant",
        "How lr moves to lr_final: constant, linear, cosine or exponential. With adaptive, lr follows adaptive_kl.",
    )
    batch_size: Count | None = 256
    epochs: Count = key(10, "The number of passes over each rollout.")
    clip_range: Positive = key(0.2, "How far an action's probability ratio may move from 1 before it is clipped.")
    clip_range_schedule: ScheduleKind = schedule_key("clip_range", "constant")
    clip_range_final: NonNegative | None = final_key("clip_range", None)
    value_clip_range: Positive | None = key(
        None, "How far a value may move in one update before it is clipped. null never clips.", needs="value_coef"
    )
    proximal_coef: NonNegative = key(0.0, "The weight of a penalty on KL(old, new). It keeps self-play from cycling.")
    proximal_coef_schedule: ScheduleKind = schedule_key("proximal_coef", "constant")
    proximal_coef_final: NonNegative | None = final_key("proximal_coef", None)
    target_kl: Positive | None = key(None, "An update ends early once a minibatch's KL(old, new) exceeds this.")
    adaptive_kl: Positive = key(
        0.01,
        "With lr_schedule=adaptive, lr changes after each epoch to keep the KL near this.",
        needs="lr_schedule=adaptive",
    )
    recompute_advantage: bool = key(False, "Whether advantages are computed again before each epoch, with new values.")
    bounds_coef: NonNegative = key(
        0.0,
        "The weight of a penalty on action means beyond ±1.1, where the action's bounds are ±1. "
        "With squash, it applies before the tanh.",
    )

    continuous_keys = (*OnPolicySettings.continuous_keys, "bounds_coef")

    def unused_keys(self) -> dict[str, str]:
        unused = super().unused_keys()
        if self.epochs == 1:
            unused["recompute_advantage"] = "there is one epoch"
        return unused

    def expected_updates(self, total_steps: int, num_envs: int) -> float:
        return self.epochs * super().expected_updates(total_steps, num_envs)


class PPO(OnPolicy):
    settings: PPOSettings

    def __init__(self, settings: PPOSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.clip_range = self.schedule("clip_range")
        self.proximal_coef = (
            self.schedule("proximal_coef") if settings.proximal_coef or settings.proximal_coef_final else None
        )
        if settings.bounds_coef:
            self.extensions.loss_terms.append(ActionBounds(settings.bounds_coef, BEYOND_CLIP))
        self.step = self.gradient_step(self.loss, self.optimizer)

    def update(self, rollout: Rollout) -> Tensors:
        self.extensions.before_update(rollout)
        reward = self.learning_reward(rollout)
        collected = self.sequences(self.compute_advantages(rollout, reward))
        sequences = collected
        for epoch in range(self.settings.epochs):
            if epoch and self.settings.recompute_advantage:
                fresh = self.compute_advantages(rollout, reward)
                advantage, target = self.sequences((fresh.advantage, fresh.target))
                sequences = sequences._replace(advantage=advantage, target=target)
            with self.context.compiler.reusing(sequences):
                within_target_kl = self.train_epoch(sequences)
            if self.settings.lr_schedule == "adaptive" and self.steps >= self.end_of_lr_warmup():
                self.adapt_rates(sequences)
            if not within_target_kl:
                break
        return self.diagnostics(collected) | self.extensions.after_update()

    def train_epoch(self, sequences: Samples) -> bool:
        """Take one pass over the rollout. Return false if the KL divergence has exceeded `target_kl`."""
        target_kl = self.settings.target_kl
        for indices in self.minibatches(sequences):
            outputs = self.step(sequences, indices)
            if target_kl is None:
                continue
            # A user's own loss may not report it.
            kl = outputs["train/kl"] if "train/kl" in outputs else self._kl(take(sequences, (slice(None), indices)))
            if kl > target_kl:
                return False
        return True

    def adapt_rates(self, sequences: Samples) -> None:
        """Adapt the learning rates to the whole rollout's KL(old ‖ new). A loss's KL lags, as it precedes its step."""
        kl = self._kl(sequences)
        for lr in self.adaptive_rates:
            adapt_rate(lr, kl, self.settings.adaptive_kl)

    def _kl(self, sequences: Samples) -> Tensor:
        """Return the mean KL(old ‖ new) under the present weights, over all ranks."""
        ranks = self.context.ranks
        rank_kl = self.mean(sequences.policy.kl(self.predict(sequences).policy), sequences).mean()
        return ranks.sum(rank_kl) / ranks.count

    def loss(self, sequences: Samples, indices: Tensor) -> tuple[Tensor, Tensors]:
        """Return the clipped loss, −min(ρÂ, clip(ρ, 1 − ε, 1 + ε)Â) + c₁ (V(s) − R)² − c₂ H(π), with ρ = π / π_old.

        `proximal_coef` adds the paper's other variant, the penalty β KL(π_old ‖ π).
        `sequences` is [steps, sequences, agents, ...], and `indices` [batch] picks the minibatch.
        """
        batch, (policy, value, *_) = self.evaluate_minibatch(sequences, indices)
        ratio = (policy.log_prob(batch.action) - batch.log_prob).exp()
        clipped = ratio.clamp(1 - self.clip_range, 1 + self.clip_range)
        surrogate = torch.minimum(ratio * batch.advantage, clipped * batch.advantage)
        policy_loss = self.mean(-surrogate, batch)

        squared_error = (value - batch.target) ** 2
        if value_clip := self.settings.value_clip_range:
            clipped_value = batch.value + (value - batch.value).clamp(-value_clip, value_clip)
            squared_error = torch.maximum(squared_error, (clipped_value - batch.target) ** 2)
        value_loss = self.mean(squared_error, batch)

        loss, metrics = self.combine(policy_loss, value_loss, policy, batch)
        with torch.set_grad_enabled(self.proximal_coef is not None and torch.is_grad_enabled()):
            metrics["train/kl"] = kl = self.mean(batch.policy.kl(policy), batch.originals())
        metrics["train/clip_fraction"] = self.mean(ratio != clipped, batch)
        return loss if self.proximal_coef is None else loss + self.proximal_coef * kl, metrics
