"""Twin delayed DDPG: Fujimoto et al. 2018.

With one critic, no delay and no target noise it is DDPG (Lillicrap et al. 2015). Actions are in [-1, 1] here.
"""

import math
from typing import Literal, Self

import torch
from pydantic import model_validator
from torch import Tensor

from rltrain.algorithms.base import Context
from rltrain.algorithms.extensions.action_bounds import TANH_SATURATION, ActionBounds
from rltrain.algorithms.off_policy.base import OffPolicy, OffPolicySettings, critic_regression, mean_of_valid_steps
from rltrain.data.replay.samplers import Transitions
from rltrain.maths.distributions import Gaussian
from rltrain.maths.trees import Tensors
from rltrain.networks.actor_weights import ActorWeights
from rltrain.networks.q_networks import Critics
from rltrain.networks.replay_encoders import ReplayEncoder
from rltrain.runtime.randomness import Random
from rltrain.schema import Count, NonNegative, Positive, key


class DeterministicActorSettings(OffPolicySettings):
    """The keys that TD3 and TD7 share."""

    actor_delay: Count = key(2, "The critic updates for each update of the actor, and in TD3 of the target networks.")
    bounds_coef: NonNegative = key(
        0.0, "The weight of a penalty on actor outputs beyond ±2.5 before the tanh, where the gradient vanishes."
    )
    target_noise: NonNegative = key(0.2, "The standard deviation of the noise that smooths the target's action.")
    target_noise_clip: NonNegative = key(0.5, "The target action's noise is clipped to ± this.", needs="target_noise")
    noise_sigma: NonNegative = key(0.1, "The scale of the exploration noise, in half-widths of the action space.")

    takes = "bounded Box actions; one agent"
    takes_box = True


class TD3Settings(DeterministicActorSettings):
    critic_lr: Positive | None = key(None, "The critics' learning rate, on lr's schedule. With null, it is lr.")
    critic_max_grad_norm: Positive | None = key(None, "The critics' gradient clip. With null, it is max_grad_norm.")
    num_critics: Count = key(2, "The number of critics. A target takes the lowest of their values.")
    noise: Literal["gaussian", "ou"] = key(
        "gaussian", "The exploration noise: gaussian, or ou for Ornstein-Uhlenbeck.", needs="noise_sigma"
    )
    noise_theta: NonNegative = key(0.15, "How strongly OU noise is pulled toward 0.", needs=("noise=ou", "noise_sigma"))
    noise_dt: Positive = key(
        1.0, "The time that passes for OU noise in one env step.", needs=("noise=ou", "noise_sigma")
    )

    @model_validator(mode="after")
    def _ou_noise_does_not_overshoot(self) -> Self:
        if self.noise_theta * self.noise_dt > 1:
            raise ValueError("algo.noise_theta × algo.noise_dt must be at most 1. Lower one of them.")
        return self


class TD3(OffPolicy):
    settings: TD3Settings
    training_state = ("ou_noise",)

    def __init__(self, settings: TD3Settings, context: Context) -> None:
        super().__init__(settings, context)
        self.critics = Critics(context.networks, settings.num_critics)
        self.actor_encoder = self.own_actor_encoder()
        self.actor = context.networks.for_actor.mlp(self.acting_encoder().size, self.spaces.action_size)
        self.target_critics = self.target_of(self.critics)
        self.target_actor = self.target_of(self.actor)
        self.target_actor_encoder = self.target_of(self.actor_encoder) if self.actor_encoder else None
        critic_optimizer = self.optimize_critic(self.critics, settings.critic_lr, settings.critic_max_grad_norm)
        self.critic_step = self.gradient_step(self.critic_loss, critic_optimizer, "critic")
        encoder_weights = self.actor_encoder.parameters() if self.actor_encoder else ()
        actor_optimizer = self.optimize([*self.actor.parameters(), *encoder_weights])
        self.actor_step = self.gradient_step(self.actor_loss, actor_optimizer, "actor")
        if settings.bounds_coef:
            self.extensions.loss_terms.append(ActionBounds(settings.bounds_coef, TANH_SATURATION))

    def initial_state(self, num_envs: int) -> Tensors:
        zeros = self.lr.new_zeros(num_envs, 1, self.spaces.action_size)
        return super().initial_state(num_envs) | ({"ou_noise": zeros} if self.settings.noise == "ou" else {})

    def acting_encoder(self) -> ReplayEncoder:
        return self.actor_encoder or self.critics.encoder

    def actor_weights(self) -> ActorWeights:
        return ActorWeights.of(self.acting_encoder(), self.actor, squashes=True)

    def noise(self, random: Random, steps: int, num_envs: int) -> Tensor:
        return random.normal(steps, num_envs, 1, self.spaces.action_size)

    def choose(
        self, features: Tensor, observation: Tensors, state: Tensors, noise: Tensor | None
    ) -> tuple[Tensor, Tensors]:
        action = self.actor(features).tanh()
        if noise is None:
            return action, state
        if self.settings.noise == "ou":
            offset = self.ou_step(state["ou_noise"], noise)
            state = {"ou_noise": offset}
        else:
            offset = self.settings.noise_sigma * noise
        return self.unless_warming_up((action + offset).clamp(-1, 1), noise), state

    def distribution(self, observation: Tensors, state: Tensors) -> Gaussian | None:
        is_independent = self.settings.noise != "ou"
        return self.with_gaussian_noise(observation, state, self.settings.noise_sigma) if is_independent else None

    def ou_step(self, offset: Tensor, normal: Tensor) -> Tensor:
        """Take an Ornstein-Uhlenbeck step, x ← x − θ x dt + σ √dt ε. Both are [envs, 1 agent, action size]."""
        settings = self.settings
        kept = 1 - settings.noise_theta * settings.noise_dt
        return kept * offset + settings.noise_sigma * math.sqrt(settings.noise_dt) * normal

    def action_value(self, observation: Tensors, action: Tensor) -> Tensor:
        return self.critics.of_action(observation, action).amin(1)

    def trains_actor(self, number: int) -> bool:
        return (number + 1) % self.settings.actor_delay == 0

    def update_noise(self, batch_size: int) -> Tensor:
        return self.random.normal(batch_size, self.spaces.action_size)

    def learn_with(self, batch: Transitions, noise: Tensor, trains_actor: bool) -> Tensor:
        error = self.critic_step(batch, noise)["error"]
        if trains_actor:
            self.actor_step(batch.observation)
            self.update_targets()
        return error

    def critic_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        """Regress each Qᵢ(s, a) toward r + γ minᵢ Qᵢ′(s′, π′(s′) + clipped noise). `noise` is [batch, action size]."""
        settings = self.settings
        with torch.no_grad():
            next_features = self.target_critics.encoder(batch.next_observation)
            encoder = self.target_actor_encoder
            actor_features = encoder(batch.next_observation) if encoder else next_features
            smoothing = (settings.target_noise * noise).clamp(-settings.target_noise_clip, settings.target_noise_clip)
            next_action = (self.target_actor(actor_features).tanh() + smoothing).clamp(-1, 1)
            next_q = self.target_critics(next_features, next_action).amin(1)
            target = batch.reward + batch.discount * next_q
        return critic_regression(self.critics.of_action(batch.observation, batch.action), target, batch)

    def actor_loss(self, observation: Tensors) -> tuple[Tensor, Tensors]:
        """Return −Q₁(s, π(s)), for `observation` [batch, ...]."""
        with torch.no_grad():
            features = self.critics.encoder(observation)
        output = self.actor(self.actor_encoder(observation) if self.actor_encoder else features)
        loss = -mean_of_valid_steps(self.critics(features, output.tanh())[:, 0], observation)
        return self.with_loss_terms(loss, {"loss/actor": loss}, observation, output)
