"""Parallelised Q-network: Gallici et al. 2025. Q(λ) on fresh rollouts, with layer norm in place of a target."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rltrain.algorithms.base import Algorithm, Context
from rltrain.algorithms.settings import (
    AlgorithmSettings,
    EpsilonGreedyKeys,
    Optimizer,
)
from rltrain.data.rollout import Rollout
from rltrain.maths.branches import Branches
from rltrain.maths.distributions import Categorical, epsilon_greedy_distribution
from rltrain.maths.returns import q_lambda_returns
from rltrain.maths.trees import Tensors, tree_map
from rltrain.networks.layers import normalize_convolutions
from rltrain.networks.q_networks import QNetwork
from rltrain.networks.settings import NetworkSettings
from rltrain.runtime.randomness import Random
from rltrain.schema import Count, Fraction, Positive, ScheduleKind, key
from rltrain.spaces.agents import Spaces


class QSamples(NamedTuple):
    """Tensors are [samples, 1 agent, ...]."""

    observation: Tensors
    action: Tensor
    target: Tensor
    weight: Tensor  # 0 for an idle step


class PQNSettings(EpsilonGreedyKeys, AlgorithmSettings):
    lr_schedule: ScheduleKind = "linear"
    optimizer: Optimizer = "radam"
    max_grad_norm: Positive | None = 10.0
    horizon: Count = 32
    batch_size: Count = 128
    epochs: Count = key(2, "The number of passes over each rollout.")
    q_lambda: Fraction = key(0.65, "The λ of Q(λ). 0 is one-step Q-learning, and 1 uses the rollout's whole return.")

    takes = "Discrete, MultiDiscrete or MultiBinary actions; one agent"
    takes_discrete = True
    takes_branches = True
    default_num_envs = 32
    default_layer_norm = True
    has_critic_keys = False

    def check(self, spaces: Spaces, network: NetworkSettings, num_envs: int) -> None:
        self.refuse_recurrence(network)

    def expected_updates(self, total_steps: int, num_envs: int) -> float:
        rollout = self.horizon * num_envs
        return total_steps / rollout * self.epochs * math.ceil(rollout / self.batch_size)


class PQN(Algorithm):
    settings: PQNSettings

    def __init__(self, settings: PQNSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.branches = Branches(*self.spaces.action_shape)
        self.q = QNetwork(context.networks, atoms=1, dueling=False, noisy_sigma=None)
        if context.networks.settings.layer_norm:
            normalize_convolutions(self.q)
        self.epsilon = self.schedule("epsilon", settings.epsilon_span)
        self.step = self.gradient_step(self.loss, self.optimize(self.q.parameters()))

    def noise(self, random: Random, steps: int, num_envs: int) -> Tensor:
        return random.normal(steps, num_envs, 1, self.branches.noise_size)

    def act(self, observation: Tensors, state: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        q = self.q(observation).squeeze(-1)
        return self.branches.epsilon_greedy(q, observation.get("mask"), self.epsilon, noise), state

    def distribution(self, observation: Tensors, state: Tensors) -> Categorical:
        action, _ = self.act(observation, state, None)
        return epsilon_greedy_distribution(action, observation.get("mask"), self.spaces.action_shape[-1], self.epsilon)

    def state_value(self, observation: Tensors, state: Tensors) -> Tensor:
        return self.branches.best_value(self.q(observation).squeeze(-1), observation.get("mask"))

    def update(self, rollout: Rollout) -> Tensors:
        weight = torch.ones_like(rollout.reward) if rollout.valid is None else rollout.valid.float()
        columns = QSamples(rollout.observation, rollout.action, self.returns(rollout), weight)
        samples = tree_map(lambda tensor: tensor.flatten(0, 1), columns)
        with self.context.compiler.reusing(samples):
            for _ in range(self.settings.epochs):
                for indices in self.random.minibatches(weight.numel(), self.settings.batch_size):
                    self.step(samples, indices)
        return {}

    def returns(self, rollout: Rollout) -> Tensor:
        """Return the Q(λ) targets [steps, envs, 1 agent], which stay fixed through all the epochs."""
        next_value = self.state_value(rollout.next_observation, {})
        reward = self.transformed_reward(rollout)
        settings = self.settings
        return q_lambda_returns(reward, next_value, rollout.terminated, rollout.done, settings.gamma, settings.q_lambda)

    def loss(self, samples: QSamples, indices: Tensor) -> tuple[Tensor, Tensors]:
        """Return ½ (Q(s, a) − G)², averaged over the samples at `indices` [batch]."""
        batch = tree_map(lambda tensor: tensor.index_select(0, indices), samples)
        observation, action, target, weight = self.extensions.transform_batch(batch)
        q = self.branches.mean(self.branches.select(self.q(observation), action), -2).squeeze(-1)
        loss = 0.5 * (weight * (q - target) ** 2).sum() / weight.sum().clamp(min=1)
        return loss, {"loss/critic": loss, "train/mean_q": q}
