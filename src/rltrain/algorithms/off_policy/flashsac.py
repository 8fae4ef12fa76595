"""FlashSAC (Holiday Robotics 2026): SAC with categorical critics, weights of a fixed norm, and noise that is held."""

import math
from dataclasses import replace
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from rltrain.algorithms.base import Algorithm, Context, training_mode
from rltrain.algorithms.off_policy.sac import SAC, SACSettings
from rltrain.data.replay.samplers import Transitions
from rltrain.errors import InputError
from rltrain.maths.distributions import TanhGaussian
from rltrain.maths.normalizers import RewardNormalizer
from rltrain.maths.returns import project_onto_atoms
from rltrain.maths.trees import Tensors, take
from rltrain.networks.q_networks import Critics
from rltrain.networks.settings import NetworkSettings
from rltrain.networks.unit_norm import UnitNormNetwork
from rltrain.runtime.randomness import Random
from rltrain.schema import Count, Fraction, NonNegative, Number, Positive, ScheduleKind, key
from rltrain.spaces.agents import Spaces

LOG_STD_BOUNDS = (-10.0, 2.0)
TARGET_STD = 0.15
# The atoms span ± this, and rewards are scaled so that every return so far lies within it.
VALUE_BOUND = 5.0


class FlashSACSettings(SACSettings):
    lr_schedule: ScheduleKind = "cosine"
    lr_final: NonNegative | None = 1.5e-4
    tau: Fraction = 0.01
    alpha: Positive = 0.01
    target_entropy: Number | None = key(
        None,
        "The entropy that alpha is tuned for. null is that of a Gaussian with a standard deviation of 0.15.",
        needs="learn_alpha",
    )
    atoms: Annotated[Count, Field(ge=2)] = key(101, "The number of atoms in a critic's distribution of returns.")
    actor_delay: Count = key(2, "The critic updates for each update of the actor and of alpha.")
    longest_hold: Count = key(16, "The most steps that exploration keeps its noise for. k steps have the odds 1 / k².")

    takes = "bounded Box actions; one agent"
    takes_discrete = False
    replays_sequences = False
    has_batch_norm = True

    def check(self, spaces: Spaces, network: NetworkSettings, num_envs: int) -> None:
        if "gail" in self.switched_on:
            raise InputError(f"{self.name}'s atoms span the env's returns, and GAIL's lie beyond them. Use algo=sac.")
        super().check(spaces, network, num_envs)

    def default_layers(self, has_cnn: bool) -> tuple[list[int], str]:
        return [64, 64], "relu"


class FlashSAC(SAC):
    settings: FlashSACSettings
    atoms: Tensor
    hold_thresholds: Tensor
    training_state = ("held_noise", "steps_to_hold")
    actor_weights = Algorithm.actor_weights  # no other algorithm has an actor of this kind

    def __init__(self, settings: FlashSACSettings, context: Context) -> None:
        scaler = RewardNormalizer(context.num_envs, 1, settings.gamma, VALUE_BOUND, return_limit=VALUE_BOUND)
        super().__init__(settings, replace(context, normalize_reward=scaler))
        self.atoms = torch.linspace(-VALUE_BOUND, VALUE_BOUND, settings.atoms)
        odds = torch.arange(1, settings.longest_hold + 1) ** -2.0
        self.hold_thresholds = (odds.cumsum(0) / odds.sum())[:-1]
        for step, network in ((self.critic_step, self.critics.mlp), (self.actor_step, self.actor)):
            assert isinstance(network, UnitNormNetwork)
            step.optimizer.after_step.append(network.project)

    def build_critics(self) -> Critics:
        networks = self.context.networks.for_critic

        def build(inputs: int, outputs: int, copies: int) -> Any:
            return UnitNormNetwork(inputs, networks.hidden, networks.nonlinearity(), outputs, copies)

        return Critics(networks, count=2, quantiles=self.settings.atoms, build_mlp=build)

    def build_actor(self, inputs: int, outputs: int) -> Any:
        networks = self.context.networks.for_actor
        return UnitNormNetwork(inputs, networks.hidden, networks.nonlinearity(), outputs, copies=1)

    def policy(self, observation: Tensors, features: Tensor | None = None) -> TanhGaussian:
        mean, x = self.actor(self.acting_encoder()(observation) if features is None else features).chunk(2, dim=-1)
        low, high = LOG_STD_BOUNDS
        return TanhGaussian(mean, low + (high - low) / 2 * (1 + x.tanh()))

    def initial_state(self, num_envs: int) -> Tensors:
        zeros = self.lr.new_zeros
        return {"held_noise": zeros(num_envs, 1, *self.shape), "steps_to_hold": zeros(num_envs, 1, 1)}

    def noise(self, random: Random, steps: int, num_envs: int) -> Tensor:
        """Draw each env's ε, and as a last entry the number of steps k to hold it for, which all envs share."""
        hold = 1 + (random.uniform(steps, 1, 1, 1) > self.hold_thresholds).sum(-1, keepdim=True)
        return torch.cat([super().noise(random, steps, num_envs), hold.expand(-1, num_envs, 1, 1)], dim=-1)

    def choose(
        self, features: Tensor, observation: Tensors, state: Tensors, noise: Tensor | None
    ) -> tuple[Tensor, Tensors]:
        if noise is None:
            return super().choose(features, observation, state, None)
        fresh, hold = noise[..., :-1], noise[..., -1:]
        # An env whose episode has just begun has a state of zeros. It draws new noise, and keeps the others' rhythm.
        held = torch.where(state["steps_to_hold"] > 0, state["held_noise"], fresh)
        left = state["steps_to_hold"].amax()
        action, _ = super().choose(features, observation, state, torch.where(self.warming_up, fresh, held))
        return action, {"held_noise": held, "steps_to_hold": torch.where(left > 0, left, hold) - 1}

    def action_value(self, observation: Tensors, action: Tensor) -> Tensor:
        return self.expectation(self.critics.of_action(observation, action)).amin(1)

    def expectation(self, logits: Tensor) -> Tensor:
        return (logits.softmax(-1) * self.atoms).sum(-1)

    def trains_actor(self, number: int) -> bool:
        return number % self.settings.actor_delay == 0

    def learn_with(self, batch: Transitions, noise: Tensor, trains_actor: bool) -> Tensor:
        critic_noise, actor_noise = noise
        if trains_actor:
            self.actor_step(_with_next(batch), actor_noise)
        error = self.critic_step(batch, critic_noise)["error"]
        self.update_targets()
        return error

    def actor_loss(self, observation: Tensors, noise: Tensor) -> tuple[Tensor, Tensors]:
        """Return α log π(a|s) − minᵢ Qᵢ(s, a), plus α · sg(H(π) − target), which tunes α.

        `observation` holds the states and then the next states, so that batch norm sees both. Only the states count.
        """
        states = slice(len(noise))
        with torch.no_grad():
            features = self.critics.encoder(observation)
        with training_mode(self.actor):
            policy = take(self.policy(observation, None if self.actor_encoder else features), states)
        draw = policy.sample(noise)
        entropy = -policy.log_prob(draw)
        q = self.expectation(self.critics(features[states], draw.tanh())).amin(1)
        loss = -(q + self.alpha() * entropy).mean()
        metrics = {"loss/actor": loss, "train/entropy": entropy, "train/alpha": self.log_alpha.exp()}
        if self.settings.learn_alpha:
            metrics["loss/alpha"] = self.log_alpha.exp() * (entropy.detach() - self.target_entropy(observation)).mean()
            loss = loss + metrics["loss/alpha"]
        return self.with_loss_terms(loss, metrics, take(observation, states), policy)

    def critic_loss(self, batch: Transitions, noise: Tensor) -> tuple[Tensor, Tensors]:
        """Return the cross-entropy of each critic to Φ(r + γ(Z′ − α log π(a′|s′))).

        Z′ is the whole distribution of the target critic with the lower mean. The critics and their targets both see
        (s, a) and (s′, a′) as one batch, so that batch norm treats them alike.
        """
        both = _with_next(batch)
        with torch.no_grad():
            next_policy = self.policy(batch.next_observation)
            draw = next_policy.sample(noise)
            actions = torch.cat([batch.action, draw.tanh()])
            with training_mode(self.target_critics):
                _, next_logits = self.target_critics.of_action(both, actions).chunk(2)
            first, second = self.expectation(next_logits).unbind(1)
            lower = torch.where((first <= second)[:, None], next_logits[:, 0], next_logits[:, 1]).softmax(-1)
            soft_atoms = self.atoms - self.alpha() * next_policy.log_prob(draw)[:, None]
            target = project_onto_atoms(lower, batch.reward[:, None] + batch.discount[:, None] * soft_atoms, self.atoms)
        with training_mode(self.critics):
            logits, _ = self.critics.of_action(both, actions).chunk(2)
        loss = (batch.weight * -(target[:, None] * logits.log_softmax(-1)).sum(-1).mean(1)).mean()
        q = self.expectation(logits.detach())
        error = (q - (target * self.atoms).sum(-1, keepdim=True)).abs().mean(1)
        return loss, {"loss/critic": loss, "train/mean_q": q, "error": error}

    def target_entropy(self, observation: Tensors) -> float:
        if self.settings.target_entropy is not None:
            return self.settings.target_entropy
        return self.shape[0] * 0.5 * math.log(2 * math.pi * math.e * TARGET_STD**2)


def _with_next(batch: Transitions) -> Tensors:
    return {name: torch.cat([field, batch.next_observation[name]]) for name, field in batch.observation.items()}
