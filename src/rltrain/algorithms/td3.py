"""Twin delayed DDPG: Fujimoto et al. 2018.

With one critic, no delay and no target noise it is DDPG (Lillicrap et al. 2015). Actions are in [-1, 1] here.
"""

import math
from typing import Literal

import torch
from torch import Tensor

from rltrain.algorithms.base import Context
from rltrain.algorithms.off_policy import OffPolicy, OffPolicySettings, critic_regression
from rltrain.engine.randomness import Random
from rltrain.maths.trees import Tensors
from rltrain.networks.q_networks import Critics
from rltrain.replay.samplers import Transitions
from rltrain.schema import Count, Fraction, NonNegative, Positive


class TD3Settings(OffPolicySettings):
    critic_lr: Positive | None
    num_critics: Count
    actor_delay: Count
    target_noise: NonNegative
    target_noise_clip: NonNegative
    noise: Literal["gaussian", "ou"]
    noise_sigma: NonNegative
    noise_theta: Fraction

    takes = "bounded Box actions; one agent"
    takes_box = True

    def unused_keys(self) -> dict[str, str]:
        unused = {} if self.noise == "ou" else {"noise_theta": "noise is gaussian"}
        return (
            super().unused_keys() | unused | ({} if self.target_noise else {"target_noise_clip": "target_noise is 0"})
        )


class TD3(OffPolicy):
    settings: TD3Settings
    training_state = ("ou_noise",)

    def __init__(self, settings: TD3Settings, context: Context) -> None:
        super().__init__(settings, context)
        self.critics = Critics(context.networks, settings.num_critics)
        self.actor = context.networks.mlp(self.critics.encoder.size, self.spaces.action_size)
        self.target_critics = self.target_of(self.critics)
        self.target_actor = self.target_of(self.actor)
        critic_optimizer = self.optimize_critic(self.critics, settings.critic_lr)
        self.critic_step = self.gradient_step(self.critic_loss, critic_optimizer, "critic")
        self.actor_step = self.gradient_step(self.actor_loss, self.optimize(self.actor.parameters()), "actor")

    def initial_state(self, num_envs: int) -> Tensors:
        zeros = self.lr.new_zeros(num_envs, 1, self.spaces.action_size)
        return {"ou_noise": zeros} if self.settings.noise == "ou" else {}

    def noise(self, random: Random, steps: int, num_envs: int) -> Tensor:
        return random.normal(steps, num_envs, 1, self.spaces.action_size)

    def act(self, observation: Tensors, state: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        action = self.actor(self.critics.encoder(observation)).tanh()
        if noise is None:
            return action, state
        offset = self.settings.noise_sigma * noise
        if self.settings.noise == "ou":
            offset = (1 - self.settings.noise_theta) * state["ou_noise"] + offset
            state = {"ou_noise": offset}
        uniform = torch.erf(noise / math.sqrt(2))
        return torch.where(self.warming_up, uniform, (action + offset).clamp(-1, 1)), state

    def learn(self, batch: Transitions, number: int) -> Tensor:
        error = self.critic_step(batch, self.random.normal(*batch.action.shape))["error"]
        if (number + 1) % self.settings.actor_delay == 0:
            self.actor_step(batch.observation)
            self.update_targets()
        return error

    def critic_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        """Each Qᵢ(s, a) against r + γ minᵢ Qᵢ′(s′, π′(s′) + clipped noise)."""
        settings = self.settings
        with torch.no_grad():
            features = self.target_critics.encoder(batch.next_observation)
            smoothing = (settings.target_noise * noise).clamp(-settings.target_noise_clip, settings.target_noise_clip)
            action = (self.target_actor(features).tanh() + smoothing).clamp(-1, 1)
            target = batch.reward + batch.discount * self.target_critics(features, action).amin(1)
        return critic_regression(self.critics(self.critics.encoder(batch.observation), batch.action), target, batch)

    def actor_loss(self, observation: Tensors) -> tuple[Tensor, Tensors]:
        """−Q₁(s, π(s))"""
        features = self.critics.encoder(observation).detach()
        loss = -self.critics(features, self.actor(features).tanh())[:, 0].mean()
        return loss, {"loss/actor": loss}
