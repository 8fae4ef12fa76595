"""Truncated quantile critics: Kuznetsov et al. 2020. SAC, with the highest quantiles left out of the target."""

from typing import Annotated, Any, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from rltrain.algorithms.off_policy.sac import SAC, SACSettings
from rltrain.data.replay.samplers import Transitions
from rltrain.maths.returns import quantile_huber_loss
from rltrain.maths.trees import Tensors
from rltrain.networks.q_networks import Critics
from rltrain.networks.settings import Widths
from rltrain.schema import Count, Whole, key


class TQCSettings(SACSettings):
    num_critics: Annotated[Count, Field(le=64)] = key(2, "The number of critics. The paper has 5.")
    critic_hidden: Widths | None = key(
        None, "The same setting as network.critic_hidden. null is network.hidden. The paper has [512, 512, 512]."
    )
    quantiles: Annotated[Count, Field(ge=2, le=1024)] = key(25, "The number of quantiles that each critic learns.")
    dropped_quantiles: Whole = key(
        2, "A target drops this many of the highest pooled atoms for each critic. More makes it more pessimistic."
    )

    takes = "bounded Box actions; one agent"
    takes_discrete = False

    @model_validator(mode="after")
    def _some_quantiles_are_kept(self) -> Self:
        if self.dropped_quantiles >= self.quantiles:
            raise ValueError("algo.dropped_quantiles must be below algo.quantiles.")
        return self


class TQC(SAC):
    settings: TQCSettings

    def build_critics(self) -> Critics:
        settings = self.settings
        networks = self.context.networks.with_hidden(settings.critic_hidden)
        return Critics(networks, settings.num_critics, settings.quantiles)

    def action_value(self, observation: Tensors, action: Tensor) -> Tensor:
        return self.critics.of_action(observation, action).mean((1, 2))

    def soft_value(self, critics: Critics, features: Tensor, policy: Any, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the actor's objective, which is the mean of all the critics' atoms plus αH(π), and also H(π)."""
        draw = policy.sample(noise)
        entropy = -policy.log_prob(draw)
        return critics(features, draw.tanh()).mean((1, 2)) + self.alpha() * entropy, entropy

    def critic_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        """Regress every critic's quantiles toward r + γ(zᵢ − α log π(a′|s′)), for the lowest of the pooled atoms z.

        `noise` is [batch, action size], and samples the next action.
        """
        settings = self.settings
        with torch.no_grad():
            next_policy = self.policy(batch.next_observation)
            draw = next_policy.sample(noise)
            next_features = self.target_critics.encoder(batch.next_observation)
            pooled = self.target_critics(next_features, draw.tanh()).flatten(1)
            kept = settings.num_critics * (settings.quantiles - settings.dropped_quantiles)
            lowest = pooled.sort().values[:, :kept]
            soft = lowest - self.alpha() * next_policy.log_prob(draw)[:, None]
            targets = batch.reward[:, None] + batch.discount[:, None] * soft
        quantiles = self.critics(self.critics.encoder(batch.observation), batch.action)
        loss = (batch.weight * quantile_huber_loss(quantiles, targets[:, None]).mean((1, 2))).mean()
        error = quantiles.mean(2) - targets.mean(1, keepdim=True)
        return loss, {"loss/critic": loss, "train/mean_q": quantiles, "error": error.abs().mean(1)}
