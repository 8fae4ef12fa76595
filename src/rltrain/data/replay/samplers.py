"""Chooses steps from a storage, and turns them into transitions or episodes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rltrain.data.replay.storage import CONTINUES_EPISODE, Storage
from rltrain.data.rollout import Rollout, Steps
from rltrain.maths.trees import Tensors, Tree, tree_map
from rltrain.runtime.randomness import Random
from rltrain.runtime.transfers import host_copy, send


def uniform_indices(storage: Storage, count: int, random: Random) -> Tensor:
    """Return `count` indices, drawn uniformly with replacement."""
    return random.integers(storage.oldest, storage.written, count, device=storage.device) % storage.capacity


def following_steps(storage: Storage, indices: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the indices of the `count` steps after each of `indices`, and which are valid. Both are [batch, count].

    A later step is valid if it has been stored, and belongs to the same episode.
    """
    offsets = torch.arange(1, count + 1, device=storage.device) * storage.num_envs
    later = (indices[:, None] + offsets) % storage.capacity
    is_stored = offsets <= ((storage.newest - indices) % storage.capacity)[:, None]
    # A cumulative product would give the same result, but the compiled sampler could then not be linked.
    continues = is_stored & storage.steps.columns[CONTINUES_EPISODE][later]
    if not count:
        return later, continues
    first_invalid = torch.where(continues, (count + 1) * storage.num_envs, offsets).amin(1, keepdim=True)
    return later, offsets < first_invalid


def episode_ending_at(storage: Storage, number: int) -> Tensor:
    """Return, in order, the indices of the stored part of the episode whose last step has this number."""
    start = min(number, storage.oldest + number % storage.num_envs)
    indices = storage.indices(start, number + 1, storage.num_envs)
    beginnings = (~storage.steps.columns[CONTINUES_EPISODE][indices]).nonzero()
    return indices[int(beginnings[-1]) :] if len(beginnings) else indices


def ended_episodes(storage: Storage, rollout: Rollout) -> Iterator[tuple[int, int, Tensor]]:
    """Yield the step, env and indices of each episode that ends in `rollout`, the last stored. It has one agent."""
    first = storage.written - rollout.reward.numel()
    ended = host_copy(rollout.terminated).cpu() | host_copy(rollout.truncated).cpu()
    if rollout.valid is not None:
        ended &= host_copy(rollout.valid).cpu()
    for step, env in ended[..., 0].nonzero().tolist():
        yield step, env, episode_ending_at(storage, first + step * storage.num_envs + env)


class Transitions(NamedTuple):
    """A batch of transitions, [batch, ...]. The value target is `reward + discount · V(next_observation)`.

    A team's observations and actions have an agent axis, and its reward is the mean over all agents. An absent agent
    counts too: its individual reward is 0, but it gets a shared reward in full.
    """

    observation: Tensors
    action: Tensor
    reward: Tensor  # discounted and summed over up to n steps
    discount: Tensor  # γ to the power of the steps taken; 0 after a termination
    next_observation: Tensors
    weight: Tensor  # the importance weight


@dataclass(frozen=True)
class NStepSampler:
    """Builds transitions with the reward Σₖ γᵏ rₜ₊ₖ over k < n, or over as many steps as the episode has."""

    storage: Storage
    gamma: float
    n_step: int
    normalize_reward: Callable[[Tensor], Tensor]
    reward_transforms: Sequence[Callable[[Steps, Tensor], Tensor]] = ()

    def __call__(self, indices: Tensor, weight: Tensor) -> Transitions:
        """Return the transitions that start at `indices` [batch], with these importance weights."""
        return self._gather(indices, weight)[0]

    def with_further_steps(self, indices: Tensor, weight: Tensor) -> tuple[Transitions, Tensor]:
        """Return the transitions, and how many steps each one spans beyond its first: [batch]."""
        batch, last = self._gather(indices, weight)
        storage = self.storage
        return batch, ((last - indices) % storage.capacity // storage.num_envs).to(storage.learning_device)

    def squeeze_agents(self, stored: Tree) -> Tree:
        """Remove the agent axis from tensors [batch, agents, ...] if there is only one agent."""
        return tree_map(lambda tensor: tensor.squeeze(1), stored)

    def _gather(self, indices: Tensor, weight: Tensor) -> tuple[Transitions, Tensor]:
        """Return the transitions, and the index of each one's last step."""
        storage = self.storage
        device = storage.learning_device
        discount = torch.full_like(weight, self.gamma)
        if self.n_step == 1:
            reward = self._rewards(indices[:, None])[:, 0]
            last = indices
        else:
            later, valid = following_steps(storage, indices, self.n_step - 1)
            # Steps beyond the episode are masked out, and may be unwritten, so the first step is read instead.
            rewards = self._rewards(torch.cat([indices[:, None], torch.where(valid, later, indices[:, None])], dim=1))
            powers = self.gamma ** torch.arange(1, self.n_step, device=device)
            reward = rewards[:, 0] + (torch.where(send(valid, device), rewards[:, 1:], 0) * powers).sum(1)
            further = valid.sum(1)
            discount = discount * self.gamma ** send(further, device)
            last = (indices + further * storage.num_envs) % storage.capacity
        stored = storage.observations(indices), storage.read("action", indices), storage.next_observations(last)
        observation, action, next_observation = self.squeeze_agents(stored)
        terminated = storage.read("terminated", last).all(1)
        return Transitions(observation, action, reward, discount * ~terminated, next_observation, weight), last

    def _rewards(self, window: Tensor) -> Tensor:
        """Return the rewards to learn from at the indices `window` [batch, steps], averaged over the agents."""
        if not self.reward_transforms:
            return self.normalize_reward(self.storage.read("reward", window.flatten()).mean(1)).view(window.shape)
        steps = self.storage.gather(window)
        reward = self.normalize_reward(steps.reward)
        for transform in self.reward_transforms:
            reward = transform(steps, reward)
        return reward.mean(-1)
