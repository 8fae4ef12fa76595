"""Soft actor-critic: Haarnoja et al. 2018, and for discrete actions Christodoulou 2019."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from rltrain.algorithms.base import Context
from rltrain.algorithms.off_policy.base import OffPolicy, OffPolicySettings, critic_regression, mean_of_valid_steps
from rltrain.data.replay.samplers import Transitions
from rltrain.maths.distributions import Categorical, TanhGaussian
from rltrain.maths.trees import Tensors
from rltrain.networks.actor_weights import ActorWeights
from rltrain.networks.q_networks import Critics
from rltrain.networks.replay_encoders import ReplayEncoder
from rltrain.runtime.randomness import Random
from rltrain.schema import Number, Positive, key

LOG_STD_BOUNDS = (-20.0, 2.0)
# The discrete paper targets 0.98 of the maximum entropy, which keeps a policy with few actions close to random.
DISCRETE_ENTROPY_SHARE = 0.5


class SACSettings(OffPolicySettings):
    critic_lr: Positive | None = key(None, "The critics' learning rate, on lr's schedule. With null, it is lr.")
    critic_max_grad_norm: Positive | None = key(None, "The critics' gradient clip. With null, it is max_grad_norm.")
    alpha: Positive = key(1.0, "The weight of the entropy, or its initial value if it is learned.")
    learn_alpha: bool = key(True, "Whether alpha is tuned so that the policy's entropy meets target_entropy.")
    target_entropy: Number | None = key(
        None,
        "The entropy that alpha is tuned for. "
        "null is minus the action's dimensions, or half of the highest possible entropy for discrete actions.",
        needs="learn_alpha",
    )

    takes = "bounded Box or Discrete actions; one agent"
    takes_box = True
    takes_discrete = True
    learns_probabilities = True


class SAC(OffPolicy):
    settings: SACSettings
    log_alpha: Tensor
    has_targets: ClassVar[bool] = True

    def __init__(self, settings: SACSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.continuous = self.spaces.continuous
        self.shape = self.spaces.action_shape
        self.critics = self.build_critics()
        if self.has_targets:
            self.target_critics = self.target_of(self.critics)
        outputs = 2 * self.shape[-1] if self.continuous else self.shape[-1]  # means and log stds, or logits
        self.actor_encoder = self.own_actor_encoder()
        self.actor = self.build_actor(self.acting_encoder().size, outputs)
        log_alpha = torch.tensor(math.log(settings.alpha))
        self.log_alpha = nn.Parameter(log_alpha) if settings.learn_alpha else log_alpha
        critic_optimizer = self.optimize_critic(self.critics, settings.critic_lr, settings.critic_max_grad_norm)
        self.critic_step = self.gradient_step(self.critic_loss, critic_optimizer, "critic")
        encoder_weights = self.actor_encoder.parameters() if self.actor_encoder else ()
        actor_optimizer = self.optimize([*self.actor.parameters(), *encoder_weights, self.log_alpha])
        self.actor_step = self.gradient_step(self.actor_loss, actor_optimizer, "actor")

    def build_critics(self) -> Critics:
        return Critics(self.context.networks, count=2)

    def build_actor(self, inputs: int, outputs: int) -> nn.Module:
        return self.context.networks.for_actor.action_mlp(inputs, outputs)

    def acting_encoder(self) -> ReplayEncoder:
        return self.actor_encoder or self.critics.encoder

    def actor_weights(self) -> ActorWeights:
        weights = ActorWeights.of(self.acting_encoder(), self.actor, squashes=True)
        if not self.continuous:
            return weights
        log_std = {}
        for name in ("weight", "bias"):  # the last layer gives the means, and then the log stds
            weights.layers[f"output.{name}"], log_std[name] = weights.layers[f"output.{name}"].chunk(2, dim=1)
        return weights._replace(log_std_layer=log_std)

    def alpha(self) -> Tensor:
        return self.log_alpha.detach().exp()

    def policy(self, observation: Tensors, features: Tensor | None = None) -> TanhGaussian | Categorical:
        """Return the policy's distribution. Pass the acting encoder's `features` if they are already computed."""
        output = self.actor(self.acting_encoder()(observation) if features is None else features)
        if not self.continuous:
            return Categorical.from_logits(output[..., None, :], observation.get("mask"))
        mean, log_std = output.chunk(2, dim=-1)
        return TanhGaussian(mean, log_std.clamp(*LOG_STD_BOUNDS))

    def noise(self, random: Random, steps: int, num_envs: int) -> Tensor:
        draw = random.normal if self.continuous else random.gumbel
        return draw(steps, num_envs, 1, *self.shape)

    def choose(
        self, features: Tensor, observation: Tensors, state: Tensors, noise: Tensor | None
    ) -> tuple[Tensor, Tensors]:
        action = self.policy(observation, features).sample(noise)
        action = action.tanh() if self.continuous else action
        if noise is None:
            return action, state
        if self.continuous:
            return self.unless_warming_up(action, noise), state
        uniform = Categorical.from_logits(torch.zeros_like(noise), observation.get("mask")).sample(noise)
        return torch.where(self.warming_up, uniform, action), state

    def distribution(self, observation: Tensors, state: Tensors) -> TanhGaussian | Categorical:
        return self.policy(observation, self.acting_features(observation, state))

    def action_value(self, observation: Tensors, action: Tensor) -> Tensor:
        return self.critics.of_action(observation, action).amin(1)

    def update_noise(self, batch_size: int) -> Tensor:
        return self.random.normal(2, batch_size, self.spaces.action_size)

    def learn_with(self, batch: Transitions, noise: Tensor, trains_actor: bool) -> Tensor:
        critic_noise, actor_noise = noise
        error = self.critic_step(batch, critic_noise)["error"]
        if trains_actor:
            self.actor_step(batch.observation, actor_noise)
        if self.has_targets:
            self.update_targets()
        return error

    def soft_value(
        self, critics: Critics, features: Tensor, policy: TanhGaussian | Categorical, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return E_π[minᵢ Qᵢ(s, a)] + αH(π) and H(π), both [batch], from one sample or a sum over discrete actions."""
        if isinstance(policy, Categorical):
            q = (policy.log_probs[:, 0].exp() * critics(features).amin(1)).sum(-1)
            entropy = policy.entropy()
        else:
            draw = policy.sample(noise)
            q = critics(features, draw.tanh()).amin(1)
            entropy = -policy.log_prob(draw)
        return q + self.alpha() * entropy, entropy

    def critic_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        """Regress each Qᵢ(s, a) toward r + γ V′(s′), where V′ is the soft value under the target critics.

        `noise` is [batch, action size], and samples the next action.
        """
        with torch.no_grad():
            next_policy = self.policy(batch.next_observation)
            next_features = self.target_critics.encoder(batch.next_observation)
            next_value, _ = self.soft_value(self.target_critics, next_features, next_policy, noise)
            target = batch.reward + batch.discount * next_value
        return critic_regression(self.critics.of_action(batch.observation, batch.action), target, batch)

    def actor_loss(self, observation: Tensors, noise: Tensor) -> tuple[Tensor, Tensors]:
        """Return −V(s) + log α · sg(H(π) − target). The policy maximises the soft value, and α rises while H is low.

        `observation` is [batch, ...], and `noise` is [batch, action size].
        """
        with torch.no_grad():
            features = self.critics.encoder(observation)
        policy = self.policy(observation, None if self.actor_encoder else features)
        value, entropy = self.soft_value(self.critics, features, policy, noise)
        loss = -mean_of_valid_steps(value, observation)
        metrics = {"loss/actor": loss, "train/entropy": entropy, "train/alpha": self.log_alpha.exp()}
        if self.settings.learn_alpha:
            excess = entropy.detach() - self.target_entropy(observation)
            metrics["loss/alpha"] = self.log_alpha * mean_of_valid_steps(excess, observation)
            loss = loss + metrics["loss/alpha"]
        return self.with_loss_terms(loss, metrics, observation, policy)

    def target_entropy(self, observation: Tensors) -> Tensor | float:
        """Return the target entropy. The default is −dimensions, or a share of the allowed actions' maximum entropy."""
        if self.settings.target_entropy is not None:
            return self.settings.target_entropy
        if self.continuous:
            return -self.shape[0]
        if "mask" in observation:
            return DISCRETE_ENTROPY_SHARE * observation["mask"].sum((-2, -1)).log()
        return DISCRETE_ENTROPY_SHARE * math.log(self.shape[-1])
