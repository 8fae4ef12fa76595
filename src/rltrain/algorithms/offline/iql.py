"""Implicit Q-learning: Kostrikov et al. 2022. It improves on a dataset without ever valuing an action outside it."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from rltrain.algorithms.base import Context
from rltrain.algorithms.extensions.hooks import ActorOutput
from rltrain.algorithms.off_policy.base import critic_regression
from rltrain.algorithms.offline.base import Offline, OfflineSettings
from rltrain.algorithms.settings import (
    final_key,
    schedule_key,
)
from rltrain.data.replay.samplers import NStepSampler, Transitions, uniform_indices
from rltrain.maths.distributions import Categorical, Gaussian
from rltrain.maths.returns import expectile_loss
from rltrain.maths.trees import Tensors
from rltrain.networks.actor_weights import ActorWeights
from rltrain.networks.q_networks import Critics
from rltrain.networks.targets import Targets
from rltrain.runtime.randomness import Random
from rltrain.schema import Fraction, NonNegative, Number, Positive, ScheduleKind, key

LOG_STD_BOUNDS = (-5.0, 2.0)


class IQLSettings(OfflineSettings):
    actor_lr: Positive = key(3e-4, "The actor's learning rate. Q and V learn at lr.")
    actor_lr_schedule: ScheduleKind = schedule_key("actor_lr", "cosine")
    actor_lr_final: NonNegative | None = final_key("actor_lr", None)
    tau: Annotated[Positive, Field(le=1)] = key(0.005, "How far the target critics move at each gradient step.")
    expectile: Fraction = key(0.7, "The expectile that V learns. 0.5 values the data's policy, and 1 its best actions.")
    beta: NonNegative = key(3.0, "The inverse temperature of the advantage weights. 0 is behaviour cloning.")
    max_weight: Positive = key(100.0, "An advantage weight is clipped to this.")
    return_range: Positive | None = key(
        1000.0, "Rewards are scaled so that the data's best and worst returns are this far apart. null scales nothing."
    )
    least_return_spread: Fraction = key(
        0.1,
        "The data's best and worst returns count as at least this far apart, as a share of the most an episode pays.",
        needs="return_range",
    )
    reward_shift: Number = key(0.0, "This is added to each reward, after return_range has scaled it.")

    takes = "bounded Box or Discrete actions; one agent; needs demonstrations"
    takes_box = True
    takes_discrete = True


class IQL(Offline):
    settings: IQLSettings
    weight: Tensor

    def __init__(self, settings: IQLSettings, context: Context) -> None:
        super().__init__(settings, context)
        networks = context.networks
        self.shape = self.spaces.action_shape
        self.critics = Critics(networks, count=2)
        self.targets = Targets()
        self.target_critics = self.targets.add(self.critics)
        value_encoder = networks.encoder(keys=networks.critic_keys)
        self.value = nn.Sequential(value_encoder, networks.for_critic.mlp(value_encoder.size, 1), nn.Flatten(0))
        actor_encoder = networks.encoder(keys=networks.actor_keys, picks=networks.picks)
        self.actor = nn.Sequential(actor_encoder, networks.for_actor.action_mlp(actor_encoder.size, self.shape[-1]))
        self.log_std = nn.Parameter(torch.zeros(self.shape[-1]), requires_grad=self.spaces.continuous)
        actor_optimizer = self.optimize([*self.actor.parameters(), self.log_std], self.schedule("actor_lr"))
        self.value_step = self.gradient_step(self.value_loss, self.optimize(self.value.parameters()), "value")
        self.actor_step = self.gradient_step(self.actor_loss, actor_optimizer, "actor")
        self.critic_step = self.gradient_step(self.critic_loss, self.optimize(self.critics.parameters()), "critic")
        if context.training:
            self.reward_scale = self.scale_of_rewards()
            self.gather = NStepSampler(self.dataset, settings.gamma, 1, self.learning_reward)
            self.weight = torch.ones(settings.batch_size)

    def scale_of_rewards(self) -> float:
        """Return the factor that puts the dataset's best and worst returns `return_range` apart, within a limit."""
        episode = self.episode_of_each_step().cpu()
        reward = self.normalize_reward(self.dataset.read("reward", self.dataset.indices(0, len(episode))))
        returns = torch.bincount(episode, reward.flatten().cpu().double())
        return_gap = (returns.max() - returns.min()).item()
        largest_sum = torch.bincount(episode, reward.flatten().abs().cpu().double()).max().item()
        return_gap = max(return_gap, self.settings.least_return_spread * largest_sum)
        return self.settings.return_range / return_gap if self.settings.return_range and return_gap else 1.0

    def learning_reward(self, reward: Tensor) -> Tensor:
        return self.reward_scale * self.normalize_reward(reward) + self.settings.reward_shift

    def policy(self, observation: Tensors) -> Gaussian | Categorical:
        output = self.actor(observation)
        if not self.spaces.continuous:
            return Categorical.from_logits(output[..., None, :], observation.get("mask"))
        return Gaussian(output.tanh(), self.log_std.clamp(*LOG_STD_BOUNDS).expand_as(output))

    def noise(self, random: Random, steps: int, num_envs: int) -> Tensor:
        draw = random.normal if self.spaces.continuous else random.gumbel
        return draw(steps, num_envs, 1, *self.shape)

    def act(self, observation: Tensors, state: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        return self.policy(observation).sample(noise), state

    def distribution(self, observation: Tensors, state: Tensors) -> Gaussian | Categorical:
        return self.policy(observation)

    def actor_weights(self) -> ActorWeights:
        return ActorWeights.of(*self.actor, squashes=True)

    def state_value(self, observation: Tensors, state: Tensors) -> Tensor:
        return self.value(observation)[:, None]

    def learn(self) -> None:
        batch = self.gather(uniform_indices(self.dataset, self.settings.batch_size, self.random), self.weight)
        batch = self.extensions.transform_batch(batch)
        q = self.value_step(batch)["q"]
        self.actor_step(batch, q)
        self.critic_step(batch)
        self.targets.update(self.settings.tau)

    def value_loss(self, batch: Transitions) -> tuple[Tensor, Tensors]:
        """Fit V to an upper expectile of Q, by the loss |τ − 1[u < 0]| u² with u = minᵢ Qᵢ′(s, a) − V(s)."""
        q = self.target_critics.of_action(batch.observation, batch.action).amin(1)
        value = self.value(batch.observation)
        loss = expectile_loss(q - value, self.settings.expectile).mean()
        return loss, {"loss/value": loss, "train/mean_value": value, "q": q}

    def actor_loss(self, batch: Transitions, q: Tensor) -> tuple[Tensor, Tensors]:
        """Return −min(exp(β(Q′(s, a) − V(s))), max_weight) log π(a|s), where `q` [batch] is Q′."""
        with torch.no_grad():
            exponent = self.settings.beta * (q - self.value(batch.observation))
            weight = exponent.clamp(max=math.log(self.settings.max_weight)).exp()
        policy = self.policy(batch.observation)
        loss = -(weight * policy.log_prob(batch.action)).mean()
        logs = {"loss/actor": loss, "train/advantage_weight": weight}
        return self.extensions.add_loss_terms(loss, logs, ActorOutput(batch.observation, policy, torch.mean))

    def critic_loss(self, batch: Transitions) -> tuple[Tensor, Tensors]:
        """Regress each Qᵢ(s, a) toward r + γ V(s′)."""
        with torch.no_grad():
            target = batch.reward + batch.discount * self.value(batch.next_observation)
        return critic_regression(self.critics.of_action(batch.observation, batch.action), target, batch)
