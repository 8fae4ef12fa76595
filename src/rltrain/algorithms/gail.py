"""Generative adversarial imitation learning: Ho and Ermon 2016. PPO, on a reward for resembling demonstrations."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from rltrain.algorithms.base import Context
from rltrain.algorithms.ppo import PPO, PPOSettings
from rltrain.algorithms.settings import Demonstrations
from rltrain.datasets.loading import load_dataset
from rltrain.engine.optimizer import ADAM_BETAS
from rltrain.maths.distributions import one_hot
from rltrain.maths.trees import Tensors, take, tree_map
from rltrain.networks.layers import MLP, Nonlinearity
from rltrain.networks.settings import NetworkSettings, Widths
from rltrain.replay.rollout import Rollout
from rltrain.replay.samplers import uniform_indices
from rltrain.replay.storage import Storage
from rltrain.schema import Count, Fraction, NonNegative, Positive, ScheduleKind
from rltrain.spaces.agents import Spaces

# An observation, with the action taken there or with the next observation: [batch, agents, ...].
Pairs = tuple[Tensors, Any]


class GAILSettings(PPOSettings):
    demonstrations: Demonstrations
    use_actions: bool
    observation_key: str | None
    task_reward_share: Fraction
    discriminator_hidden: Widths
    discriminator_lr: Positive
    discriminator_lr_schedule: ScheduleKind | None
    discriminator_lr_final: NonNegative | None
    discriminator_updates: Count
    discriminator_batch_size: Count
    gradient_penalty_coef: NonNegative

    takes = "any actions; one agent or several; needs demonstrations"
    data_parallel = False
    switches: ClassVar = {"discriminator_lr_schedule": ("discriminator_lr_final",)}

    def env_requests(self) -> dict[str, Any]:
        return super().env_requests() | {"extra_key": self.observation_key}

    def check(self, spaces: Spaces, network: NetworkSettings, num_envs: int) -> None:
        self.require_demonstrations(self.demonstrations)
        super().check(spaces, network, num_envs)


class GAIL(PPO):
    settings: GAILSettings
    dataset: Storage

    def __init__(self, settings: GAILSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.encoder = None if settings.observation_key else context.networks.encoder()
        observation_width = self.encoder.size if self.encoder else self.spaces.extra_size
        inputs = observation_width + (self.spaces.action_width if settings.use_actions else observation_width)
        self.discriminator = MLP(inputs, settings.discriminator_hidden, Nonlinearity("tanh", False), outputs=1)
        parameters = [*self.discriminator.parameters(), *(self.encoder.parameters() if self.encoder else ())]
        lr = self.schedule("discriminator_lr")
        if settings.discriminator_lr_schedule is None:
            self.adaptive_rates.append(lr)
        optimizer = self.optimize(parameters, lr, kind="adam", betas=ADAM_BETAS, max_grad_norm=None)
        self.discriminate = self.gradient_step(self.discriminator_loss, optimizer, "discriminator")
        self.counters = {"train/imitation_reward": torch.zeros(())}
        self.action_limits = torch.tensor(self.spaces.action_limits)
        if context.training and settings.demonstrations:
            self.dataset = load_dataset(settings.demonstrations, self.spaces, settings.use_actions, context.device)

    def embed(self, env_action: Tensor) -> Tensor:
        """[..., agents, size] as the env took it: continuous parts clipped, and choices one-hot."""
        clipped = env_action.clamp(*self.action_limits)
        parts = [
            clipped[..., slot.columns]
            if slot.continuous
            else one_hot(env_action[..., slot.columns], slot.shape[1]).flatten(-2)
            for slot in self.spaces.action_slots
        ]
        return torch.cat(parts, dim=-1)

    def features(self, pairs: Pairs) -> Tensor:
        """The discriminator's input, [batch, agents, width]."""

        def encode(observation: Tensors) -> Tensor:
            if self.encoder:
                return self.encoder(observation)
            return self.normalize_observation(observation["extra"], "extra")

        observation, second = pairs
        encode_second = self.embed if self.settings.use_actions else encode
        return torch.cat([encode(observation), encode_second(second)], -1)

    def learning_reward(self, rollout: Rollout) -> Tensor:
        """Train the discriminator f on the rollout. The reward [steps, envs, agents] is softplus(f) = −log(1 − D)."""
        settings = self.settings
        second = self.env_action(rollout.action) if settings.use_actions else rollout.next_observation
        pairs = tree_map(lambda tensor: tensor.flatten(0, 1), (rollout.observation, second))
        count = rollout.reward.shape[:2].numel()
        for _ in range(settings.discriminator_updates):
            expert = self.sample_expert()
            indices = self.random.integers(0, count, settings.discriminator_batch_size)
            self.discriminate(expert, take(pairs, indices))

        imitation = F.softplus(self.discriminator(self.features(pairs))).view_as(rollout.reward)
        imitation = imitation * rollout.observation.get("alive", 1)
        self.counters["train/imitation_reward"].copy_(imitation.mean())
        return imitation.lerp(super().learning_reward(rollout), settings.task_reward_share)

    def sample_expert(self) -> Pairs:
        storage = self.dataset
        indices = uniform_indices(storage, self.settings.discriminator_batch_size, self.random)
        second = storage.read("action", indices) if self.settings.use_actions else storage.next_observations(indices)
        return storage.observations(indices), second

    def discriminator_loss(self, expert: Pairs, learner: Pairs) -> tuple[Tensor, Tensors]:
        """−E_expert log σ(f) − E_learner log(1 − σ(f)) + c E_expert ‖∇f‖²"""
        expert_features = self.features(expert).requires_grad_()
        expert_logit = self.discriminator(expert_features)[..., 0]
        learner_logit = self.discriminator(self.features(learner))[..., 0]
        loss = _mean(F.softplus(-expert_logit), expert) + _mean(F.softplus(learner_logit), learner)
        expert_accuracy = _mean((expert_logit > 0).float(), expert)
        learner_accuracy = _mean((learner_logit < 0).float(), learner)
        metrics = {"loss/discriminator": loss, "train/discriminator_accuracy": (expert_accuracy + learner_accuracy) / 2}
        if self.settings.gradient_penalty_coef:
            (gradient,) = torch.autograd.grad(expert_logit.sum(), expert_features, create_graph=True)
            metrics["loss/gradient_penalty"] = _mean((gradient**2).sum(-1), expert)
            loss = loss + self.settings.gradient_penalty_coef * metrics["loss/gradient_penalty"]
        return loss, metrics


def _mean(values: Tensor, pairs: Pairs) -> Tensor:
    """Of `values` [batch, agents], over the agents that are present."""
    observation, _ = pairs
    alive = observation.get("alive")
    return values.mean() if alive is None else (values * alive).sum() / alive.sum().clamp(min=1)
