"""TD3+BC: Fujimoto and Gu 2021. TD3 on a dataset, with an actor that also stays close to the dataset's actions.

Actions are in [-1, 1] here.
"""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from rltrain.algorithms.base import Context
from rltrain.algorithms.extensions.hooks import ActorOutput
from rltrain.algorithms.off_policy.base import critic_regression
from rltrain.algorithms.offline.base import Offline, OfflineSettings
from rltrain.data.replay.samplers import NStepSampler, Transitions, uniform_indices
from rltrain.maths.distributions import Gaussian
from rltrain.maths.trees import Tensors, take
from rltrain.networks.actor_weights import ActorWeights
from rltrain.networks.q_networks import Critics
from rltrain.networks.targets import Targets
from rltrain.runtime.randomness import Random
from rltrain.schema import Count, NonNegative, Positive, key

# Only values that are all 0 come below this, and then the actor only clones.
SMALLEST_Q = 1e-20


class TD3BCSettings(OfflineSettings):
    alpha: NonNegative = key(2.5, "The weight of the normalised Q against the cloning loss. 0 is behaviour cloning.")
    tau: Annotated[Positive, Field(le=1)] = key(0.005, "How far the target networks move at each update of the actor.")
    actor_delay: Count = key(2, "The critic updates for each update of the actor and of the target networks.")
    target_noise: NonNegative = key(0.2, "The standard deviation of the noise that smooths the target's action.")
    target_noise_clip: NonNegative = key(0.5, "The target action's noise is clipped to ± this.", needs="target_noise")

    takes = "bounded Box actions; one agent; needs demonstrations"
    takes_box = True


class TD3BC(Offline):
    settings: TD3BCSettings
    weight: Tensor
    updates: Tensor

    def __init__(self, settings: TD3BCSettings, context: Context) -> None:
        super().__init__(settings, context)
        networks = context.networks
        self.critics = Critics(networks, count=2)
        encoder = networks.encoder(keys=networks.actor_keys)
        self.actor = nn.Sequential(encoder, networks.for_actor.mlp(encoder.size, self.spaces.action_size))
        self.targets = Targets()
        self.target_critics = self.targets.add(self.critics)
        self.target_actor = self.targets.add(self.actor)
        self.critic_step = self.gradient_step(self.critic_loss, self.optimize(self.critics.parameters()), "critic")
        self.actor_step = self.gradient_step(self.actor_loss, self.optimize(self.actor.parameters()), "actor")
        self.updates = self.counters["train/critic_updates"] = torch.tensor(0, device="cpu")
        if context.training:
            self.gather = NStepSampler(self.dataset, settings.gamma, 1, self.normalize_reward)
            self.weight = torch.ones(settings.batch_size)

    def noise(self, random: Random, steps: int, num_envs: int) -> Tensor:
        """Return zeros, since the actor is deterministic and never explores."""
        return self.lr.new_zeros(steps, num_envs, 1, self.spaces.action_size)

    def act(self, observation: Tensors, state: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        return self.actor(observation).tanh(), state

    def actor_weights(self) -> ActorWeights:
        return ActorWeights.of(*self.actor, squashes=True)

    def state_value(self, observation: Tensors, state: Tensors) -> Tensor:
        observation = take(observation, (slice(None), 0))
        return self.critics.of_action(observation, self.actor(observation).tanh()).amin(1, keepdim=True)

    def learn(self) -> None:
        batch = self.gather(uniform_indices(self.dataset, self.settings.batch_size, self.random), self.weight)
        batch = self.extensions.transform_batch(batch)
        self.critic_step(batch, self.random.normal(*batch.action.shape))
        if self.updates.add_(1) % self.settings.actor_delay == 0:
            self.actor_step(batch.observation, batch.action)
            self.targets.update(self.settings.tau)

    def critic_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        """Regress each Qᵢ(s, a) toward r + γ minᵢ Qᵢ′(s′, π′(s′) + clipped noise). `noise` is shaped like actions."""
        limit = self.settings.target_noise_clip
        with torch.no_grad():
            next_action = self.target_actor(batch.next_observation).tanh()
            next_action = (next_action + (self.settings.target_noise * noise).clamp(-limit, limit)).clamp(-1, 1)
            next_q = self.target_critics.of_action(batch.next_observation, next_action).amin(1)
            target = batch.reward + batch.discount * next_q
        return critic_regression(self.critics.of_action(batch.observation, batch.action), target, batch)

    def actor_loss(self, observation: Tensors, action: Tensor) -> tuple[Tensor, Tensors]:
        """Return −λ mean Q₁(s, π(s)) + mean (π(s) − a)², with λ = α / sg(mean |Q₁(s, π(s))|)."""
        with torch.no_grad():
            features = self.critics.encoder(observation)
        output = self.actor(observation)
        q = self.critics(features, output.tanh())[:, 0]
        cloning = ((output.tanh() - action) ** 2).mean()
        loss = -self.settings.alpha / q.detach().abs().mean().clamp(min=SMALLEST_Q) * q.mean() + cloning
        actor = ActorOutput(observation, Gaussian(output, torch.zeros_like(output)), torch.mean)
        return self.extensions.add_loss_terms(loss, {"loss/actor": loss, "loss/cloning": cloning}, actor)
