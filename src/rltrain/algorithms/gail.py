"""Generative adversarial imitation learning: Ho and Ermon 2016. PPO, on a reward for resembling demonstrations."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from rltrain.algorithms.base import Context
from rltrain.algorithms.ppo import PPO, PPOSettings
from rltrain.datasets.loading import load_demonstrations
from rltrain.errors import InputError
from rltrain.maths.distributions import one_hot
from rltrain.maths.trees import Tensors, take, tree_map
from rltrain.networks.layers import MLP, Nonlinearity
from rltrain.networks.settings import NetworkSettings, Widths
from rltrain.replay.rollout import Rollout
from rltrain.schema import Count, Fraction, NonNegative, Positive
from rltrain.spaces.agents import Spaces

# An observation, with the action taken there or with its successor: [batch, agents, ...].
Pairs = tuple[Tensors, Any]


class GAILSettings(PPOSettings):
    demonstrations: str | None
    use_actions: bool
    observation_key: str | None
    task_reward_share: Fraction
    discriminator_hidden: Widths
    discriminator_lr: Positive
    discriminator_updates: Count
    discriminator_batch_size: Count
    gradient_penalty_coef: NonNegative

    takes = "any actions; one agent or several; needs demonstrations"
    data_parallel = False

    def env_requests(self) -> dict[str, Any]:
        return super().env_requests() | {"extra_key": self.observation_key}

    def check(self, spaces: Spaces, network: NetworkSettings, num_envs: int) -> None:
        if not self.demonstrations:
            raise InputError(
                "gail needs algo.demonstrations: a Minari dataset's id or path. "
                "`rltrain eval RUN record=NAME` makes one."
            )
        super().check(spaces, network, num_envs)


class GAIL(PPO):
    settings: GAILSettings

    def __init__(self, settings: GAILSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.encoder = None if settings.observation_key else context.networks.encoder()
        seen = self.encoder.size if self.encoder else self.spaces.extra_size
        inputs = seen + (math.prod(self.spaces.action_shape) if settings.use_actions else seen)
        self.discriminator = MLP(inputs, settings.discriminator_hidden, Nonlinearity("tanh", False), outputs=1)
        parameters = [*self.discriminator.parameters(), *(self.encoder.parameters() if self.encoder else ())]
        optimizer = self.optimize(parameters, torch.tensor(settings.discriminator_lr), kind="adam", max_grad_norm=None)
        self.discriminate = self.gradient_step(self.discriminator_loss, optimizer, "discriminator")
        self.counters = {"train/discriminator_lr": optimizer.lr, "train/imitation_reward": torch.zeros(())}
        self.action_limits = torch.tensor(self.spaces.action_limits)
        if context.training and settings.demonstrations:
            shown = load_demonstrations(settings.demonstrations, self.spaces, settings.use_actions)
            observation, next_observation = (
                {name: torch.tensor(field) for name, field in part.items()} for part in shown[:2]
            )
            self.expert = self.pairs(
                observation, next_observation, None if shown.action is None else torch.tensor(shown.action)
            )

    def pairs(self, observation: Tensors, next_observation: Tensors, env_action: Tensor | None) -> Pairs:
        if env_action is None or not self.settings.use_actions:
            return observation, next_observation
        if self.spaces.continuous:
            return observation, env_action.clamp(*self.action_limits)
        return observation, one_hot(env_action, self.spaces.action_shape[1]).flatten(-2)

    def features(self, pairs: Pairs) -> Tensor:
        def see(observation: Tensors) -> Tensor:
            return self.encoder(observation) if self.encoder else self.normalize_observation(observation, "extra")

        observation, second = pairs
        return torch.cat([see(observation), second if self.settings.use_actions else see(second)], dim=-1)

    def learning_reward(self, rollout: Rollout) -> Tensor:
        """Train the discriminator f on the rollout; then the reward is softplus(f) = −log(1 − D)."""
        settings = self.settings
        pairs = self.pairs(rollout.observation, rollout.next_observation, self.env_action(rollout.action))
        pairs = tree_map(lambda tensor: tensor.flatten(0, 1), pairs)
        for _ in range(settings.discriminator_updates):
            self.discriminate(self.draw(self.expert), self.draw(pairs))

        imitation = F.softplus(self.discriminator(self.features(pairs))).view_as(rollout.reward)
        imitation = imitation * rollout.observation.get("alive", 1)
        self.counters["train/imitation_reward"].copy_(imitation.mean())
        return imitation.lerp(super().learning_reward(rollout), settings.task_reward_share)

    def draw(self, pairs: Pairs) -> Pairs:
        count = len(next(iter(pairs[0].values())))
        return take(pairs, self.random.integers(0, count, self.settings.discriminator_batch_size))

    def discriminator_loss(self, expert: Pairs, learner: Pairs) -> tuple[Tensor, Tensors]:
        """−E_expert log σ(f) − E_learner log(1 − σ(f)) + c E_expert ‖∇f‖²"""

        def mean(values: Tensor, pairs: Pairs) -> Tensor:
            alive = pairs[0].get("alive")
            return values.mean() if alive is None else (values * alive).sum() / alive.sum().clamp(min=1)

        shown = self.features(expert).requires_grad_()
        on_expert, on_learner = self.discriminator(shown)[..., 0], self.discriminator(self.features(learner))[..., 0]
        loss = mean(F.softplus(-on_expert), expert) + mean(F.softplus(on_learner), learner)
        accuracy = (mean((on_expert > 0).float(), expert) + mean((on_learner < 0).float(), learner)) / 2
        metrics = {"loss/discriminator": loss, "train/discriminator_accuracy": accuracy}
        if self.settings.gradient_penalty_coef:
            (slope,) = torch.autograd.grad(on_expert.sum(), shown, create_graph=True)
            metrics["loss/gradient_penalty"] = mean((slope**2).sum(-1), expert)
            loss = loss + self.settings.gradient_penalty_coef * metrics["loss/gradient_penalty"]
        return loss, metrics
