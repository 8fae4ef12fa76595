"""CrossQ: Bhatt et al. 2024. SAC with batch renormalisation in place of target networks."""

import torch
from torch import Tensor

from rltrain.algorithms.base import training_mode
from rltrain.algorithms.off_policy.base import critic_regression
from rltrain.algorithms.off_policy.sac import SAC, SACSettings
from rltrain.algorithms.settings import Betas
from rltrain.data.replay.samplers import Transitions
from rltrain.maths.trees import Tensors
from rltrain.networks.batch_renorm import RenormalizedMLP
from rltrain.networks.factory import Networks
from rltrain.networks.layers import MLP
from rltrain.networks.q_networks import Critics
from rltrain.networks.settings import Widths
from rltrain.schema import Count, Fraction, Positive, Whole, key


class CrossQSettings(SACSettings):
    lr: Positive = 1e-3
    adam_betas: Betas = [0.5, 0.999]  # noqa: RUF012
    critic_hidden: Widths | None = key(
        [1024, 1024],
        "The same setting as network.critic_hidden. null is network.hidden. The paper's [2048, 2048] need a GPU.",
    )
    actor_delay: Count = key(3, "The critic updates for each update of the actor and of alpha.")
    batch_norm_momentum: Fraction = key(0.01, "A batch's share of the running statistics. Flax would call it 0.99.")
    batch_norm_warmup: Whole = key(100_000, "The batches of plain batch norm before batch renormalisation begins.")

    takes = "bounded Box actions; one agent"
    takes_discrete = False
    replays_sequences = False
    has_batch_norm = True

    def unused_keys(self) -> dict[str, str]:
        return super().unused_keys() | {"tau": "there is no target network"}


class CrossQ(SAC):
    settings: CrossQSettings
    has_targets = False

    def build_critics(self) -> Critics:
        return Critics(self.context.networks, count=2, build_mlp=self.build_critic_mlp)

    def build_critic_mlp(self, inputs: int, outputs: int, copies: int) -> MLP:
        networks = self.context.networks.with_hidden(self.settings.critic_hidden).for_critic
        return self.renormalized_mlp(networks, inputs, outputs, copies)

    def build_actor(self, inputs: int, outputs: int) -> MLP:
        return self.renormalized_mlp(self.context.networks.for_actor, inputs, outputs, copies=1)

    def renormalized_mlp(self, networks: Networks, inputs: int, outputs: int, copies: int) -> MLP:
        norm = self.settings.batch_norm_momentum, self.settings.batch_norm_warmup
        return RenormalizedMLP(networks, inputs, outputs, copies, *norm)

    def trains_actor(self, number: int) -> bool:
        return (number + 1) % self.settings.actor_delay == 0

    def critic_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        """Regress each Qᵢ(s, a) toward sg(r + γ(minᵢ Qᵢ(s′, a′) − α log π(a′|s′))).

        (s, a) and (s′, a′) pass through the critics as one batch, so that both are normalised by the same statistics.
        `noise` is [batch, action size], and samples the next action.
        """
        with torch.no_grad():
            next_policy = self.policy(batch.next_observation)
            draw = next_policy.sample(noise)
        both = {name: torch.cat([field, batch.next_observation[name]]) for name, field in batch.observation.items()}
        with training_mode(self.critics):
            q, next_q = self.critics(self.critics.encoder(both), torch.cat([batch.action, draw.tanh()])).chunk(2)
        next_value = next_q.detach().amin(1) - self.alpha() * next_policy.log_prob(draw)
        return critic_regression(q, batch.reward + batch.discount * next_value, batch)

    def actor_loss(self, observation: Tensors, noise: Tensor) -> tuple[Tensor, Tensors]:
        """Return SAC's actor loss. The actor uses batch statistics, and the critics use their running statistics."""
        with training_mode(self.actor):
            return super().actor_loss(observation, noise)
