"""Shared experience actor-critic: Christianos et al. 2020.

Each agent has its own weights, and also learns from the other agents' steps, with importance weights. A stream is one
agent's experience, and a learner is one agent's network. Every learner runs on every stream: tensors [envs, agents] are
expanded to [envs × streams, learners], which the network treats as more envs.
"""

from typing import Literal

import torch
from torch import Tensor

from rltrain.algorithms.on_policy.a2c import A2C, A2CSettings
from rltrain.algorithms.on_policy.base import Samples
from rltrain.data.rollout import Rollout
from rltrain.maths.distributions import Distribution
from rltrain.maths.trees import Tensors, Tree, tree_map
from rltrain.schema import NonNegative, key
from rltrain.spaces.agents import Spaces


class SEACSettings(A2CSettings):
    share_weights: Literal[False] = False
    # The standard deviation of an agent's own advantages is no scale for its advantages on other agents' steps.
    normalize_advantage: Literal[False] = False
    shared_experience_coef: NonNegative = key(1.0, "The weight of the other agents' steps. With 0, this is IAC.")

    takes = "any actions; several agents"

    def incompatibility(self, spaces: Spaces) -> str | None:
        return "it shares experience among agents, and there is only one" if spaces.num_agents == 1 else None


class SEAC(A2C):
    settings: SEACSettings

    def cross(self, tree: Tree, env_axis: int) -> Tree:
        """Expand [envs, agents] to [envs × streams, learners], so that each learner gets a copy of each stream."""

        def for_each_learner(tensor: Tensor) -> Tensor:
            streams = tensor.flatten(env_axis, env_axis + 1)
            return torch.stack([streams] * self.copies, dim=env_axis + 1)

        return tree_map(for_each_learner, tree)

    def diagonal(self, crossed: Tensor, env_axis: int) -> Tensor:
        """Reduce [envs × streams, learners] to [envs, agents], by keeping each learner's result on its own stream."""
        pairs = crossed.unflatten(env_axis, (-1, self.copies)).flatten(env_axis + 1, env_axis + 2)
        return pairs.index_select(env_axis + 1, torch.arange(self.copies, device=pairs.device) * (self.copies + 1))

    def split_streams(self, state: Tensors) -> Tensors:
        """Reshape [envs × streams, learners, ...] to [envs, streams, learners, ...]."""
        return tree_map(lambda tensor: tensor.unflatten(0, (-1, self.copies)), state)

    @staticmethod
    def merge_streams(state: Tensors) -> Tensors:
        return tree_map(lambda tensor: tensor.flatten(0, 1), state)

    def initial_state(self, num_envs: int) -> Tensors:
        """Return zeros [envs, streams, learners, ...], so that an episode's end resets every learner on that stream."""
        return self.split_streams(super().initial_state(num_envs * self.copies))

    def act(self, observation: Tensors, state: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        if not state:
            return super().act(observation, state, noise)
        features, hidden = self.network.step(self.cross(observation, 0), self.merge_streams(state))
        action = self.network.head.sample(self.diagonal(features, 0), observation, noise)
        state = self.network.carry(hidden, self.cross(action, 0))
        return action, self.split_streams(state)

    def distribution(self, observation: Tensors, state: Tensors) -> Distribution:
        if not state:
            return super().distribution(observation, state)
        features, _ = self.network.step(self.cross(observation, 0), self.merge_streams(state))
        return self.network.head(self.diagonal(features, 0), observation)

    def state_value(self, observation: Tensors, state: Tensors) -> Tensor:
        return self.diagonal(super().state_value(self.cross(observation, 0), self.merge_streams(state)), 0)

    def compute_advantages(self, rollout: Rollout, reward: Tensor) -> Samples:
        """Return each learner's advantages on each stream, with the log-probability under the agent that acted."""
        steps, envs = rollout.bootstrap_indices
        agents = torch.arange(self.copies, device=envs.device)
        streams = (envs[:, None] * self.copies + agents).flatten()
        crossed = self.cross(rollout._replace(state={}, bootstrap_indices=()), 1)  # type: ignore[arg-type]
        crossed = crossed._replace(
            state=self.merge_streams(rollout.state),
            bootstrap_indices=(steps.repeat_interleave(self.copies), streams),
        )
        samples = super().compute_advantages(crossed, self.cross(reward, 1))
        is_own = (agents[:, None] == agents).repeat(reward.shape[1], 1)
        behaviour_log_prob = self.cross(self.diagonal(samples.log_prob, 1), 1)
        return samples._replace(weight=samples.weight * is_own, log_prob=behaviour_log_prob)

    def minibatches(self, sequences: Samples) -> tuple[Tensor, ...]:
        """Return shuffled minibatches that keep each env's streams together."""
        by_env = super().minibatches(sequences._replace(value=sequences.value[:, :: self.copies]))
        streams = torch.arange(self.copies, device=sequences.value.device)
        return tuple((indices[:, None] * self.copies + streams).flatten() for indices in by_env)

    def loss(self, sequences: Samples, indices: Tensor) -> tuple[Tensor, Tensors]:
        """Return A2C's losses on learner i's own steps, plus c · sg[πᵢ(aₖ|oₖ) / πₖ(aₖ|oₖ)] times those on agent k's.

        `sequences` is [steps, sequences × streams, learners, ...], and the loss is [learners].
        """
        batch, (policy, value, *_) = self.evaluate_minibatch(sequences, indices)
        log_prob = policy.log_prob(batch.action)
        is_other = batch.weight.amax(-1, keepdim=True) - batch.weight
        importance = torch.where(is_other > 0, log_prob.detach() - batch.log_prob, -torch.inf).exp()
        weight = batch.weight + self.settings.shared_experience_coef * importance
        own_steps = batch.weight.sum((0, 1)).clamp(min=1)

        policy_loss = (weight * -batch.advantage * log_prob).sum((0, 1)) / own_steps
        value_loss = (weight * (value - batch.target) ** 2).sum((0, 1)) / own_steps
        loss, metrics = self.combine(policy_loss, value_loss, policy, batch)
        return loss, metrics | {"train/importance_weight": importance.sum() / is_other.sum().clamp(min=1)}
