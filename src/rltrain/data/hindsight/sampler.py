"""Hindsight experience replay (Andrychowicz et al. 2017): a step is replayed as if its goal were one reached later."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rltrain.data.hindsight.goal_evidence import RewardFit, TerminationRule
from rltrain.data.hindsight.goal_steps import ACHIEVED, DESIRED, GoalSteps, GoalTask, apply_affine
from rltrain.data.replay.samplers import Transitions, following_steps
from rltrain.data.replay.storage import CONTINUES_EPISODE, INFO, Storage
from rltrain.data.rollout import Rollout, Steps
from rltrain.errors import InputError
from rltrain.maths.trees import Tensors, tree_map
from rltrain.runtime.randomness import Random
from rltrain.runtime.transfers import host_copy, to_device
from rltrain.spaces.agents import Spaces
from rltrain.spaces.nested import describe_space

FRAMES_TO_CHECK = 100


def check_goals(spaces: Spaces) -> None:
    parts = {part.field: part for part in spaces.observations[0]}
    achieved = parts.get(ACHIEVED)
    desired = parts.get(DESIRED)
    if not (achieved and desired and (achieved.kind, achieved.shape) == (desired.kind, desired.shape)):
        raise InputError(
            "algo.her needs a Dict observation whose achieved_goal and desired_goal are arrays of one shape, "
            f"but this env has {describe_space(spaces.observation_spaces[0])}."
        )
    if desired.is_spatial:
        raise InputError(
            "algo.her takes goals as vectors. Set 'env.observation_kind={achieved_goal:vector,desired_goal:vector}'."
        )


@dataclass(eq=False)
class HindsightSampler:
    """Relabels `goals` of every `goals` + 1 transitions with a goal that their episode achieved then or later.

    A transition keeps its real goal if it is unknown whether the new one would have ended the episode.
    """

    storage: Storage
    task: GoalTask
    goals: int
    gamma: float
    n_step: int
    normalize_reward: Callable[[Tensor], Tensor]
    random: Random
    reward_transforms: Sequence[Callable[[Steps, Tensor], Tensor]] = ()  # they see each step with its real goal

    def __post_init__(self) -> None:
        self.reward_fit = RewardFit()
        self.endings = TerminationRule(self.storage.capacity)
        zeros = torch.zeros(self.storage.capacity, dtype=torch.int64, device=self.storage.device)
        self.state: Tensors = {
            "episodes": zeros.new_zeros(self.storage.num_envs),  # how many episodes each env has begun
            "slot": zeros,  # for each step, its episode's index in "last_step"
            "last_step": zeros.clone(),  # the number of each episode's latest step
            **self.reward_fit.state,
            **self.endings.state,
        }

    def add(self, rollout: Rollout) -> None:
        """Track the episodes of a rollout that has just been added to the storage."""
        storage = self.storage
        state = self.state
        numbers = torch.arange(storage.written - rollout.reward.numel(), storage.written, device=storage.device)
        indices = numbers % storage.capacity
        begins = ~storage.steps.columns[CONTINUES_EPISODE][indices].view(-1, storage.num_envs)
        episodes = state["episodes"] + begins.cumsum(0)
        state["episodes"].copy_(episodes[-1])
        # An env has no more episodes in the storage than steps, so no two share a slot.
        slots = (episodes.flatten() * storage.num_envs + numbers % storage.num_envs) % storage.capacity
        state["slot"][indices] = slots
        state["last_step"].scatter_reduce_(0, slots, numbers, "amax")

        is_valid = slice(None) if rollout.valid is None else _on_host(rollout.valid).ravel()
        flags = rollout.terminated, rollout.done, rollout.info["is_success"]
        valid_indices = _on_host(indices)[is_valid]
        if len(valid_indices):
            steps = self._goal_steps(torch.from_numpy(valid_indices).to(storage.device))
            if self.reward_fit.frames < FRAMES_TO_CHECK:
                steps.check_that_success_is_not_read()
            computed, _, gap = steps.compute(steps.desired)
            self.reward_fit.add(computed[steps.is_played], steps.reward[steps.is_played])
            self.endings.add(valid_indices, steps, gap, *(_on_host(flag).ravel()[is_valid] for flag in flags))

    def _goal_steps(self, indices: Tensor) -> GoalSteps:
        storage = self.storage
        goals = torch.cat([storage.read(name, indices) for name in (f"next_{ACHIEVED}", DESIRED, f"next_{DESIRED}")], 1)
        columns = {name: _on_host(column)[:, 0] for name, column in storage.info(indices).items()}
        return GoalSteps(self.task, columns, _on_host(goals), _on_host(storage.read("reward", indices))[:, 0])

    def __call__(self, indices: Tensor, weight: Tensor) -> Transitions:
        """Return n-step transitions for `indices` [batch], with rewards and terminations recomputed for new goals."""
        storage = self.storage
        device = storage.learning_device
        relabel_draw, future_draw = self.random.uniform(2, len(indices))
        source = self._later_step(indices, future_draw.to(storage.device))
        goal = storage.read(f"next_{ACHIEVED}", source).squeeze(1)

        later, is_stored = following_steps(storage, indices, self.n_step - 1)
        # Steps beyond the episode are masked out later, and may be unwritten, so the first step is read instead.
        window = torch.cat([indices[:, None], torch.where(is_stored, later, indices[:, None])], dim=1)  # [batch, n]
        reward, terminated, is_known = self._relabel(window, source)
        is_relabelled = ((relabel_draw < self.goals / (self.goals + 1)) & is_known)[:, None]
        reward = torch.where(is_relabelled, reward, self._read("reward", window))
        terminated = torch.where(is_relabelled, terminated, self._read("terminated", window))
        continues = (is_stored.to(device) & ~terminated[:, :-1]).cumprod(1) > 0
        further = continues.sum(1, keepdim=True)
        steps = torch.arange(self.n_step, device=device)
        reward = self.normalize_reward(reward)
        for transform in self.reward_transforms:
            reward = transform(storage.gather(window), reward[..., None])[..., 0]
        reward = torch.where(steps <= further, self.gamma**steps * reward, 0).sum(1)
        discount = (self.gamma ** (further + 1) * ~terminated.gather(1, further)).squeeze(1)

        last = window.gather(1, further.to(storage.device)).squeeze(1)
        stored = storage.observations(indices), storage.read("action", indices), storage.next_observations(last)
        observation, action, next_observation = tree_map(lambda tensor: tensor.squeeze(1), stored)
        for fields in (observation, next_observation):
            fields[DESIRED] = torch.where(is_relabelled, goal, fields[DESIRED])
        return Transitions(observation, action, reward, discount, next_observation, weight)

    def _later_step(self, indices: Tensor, uniform: Tensor) -> Tensor:
        """Draw, for each index, a step between it and the latest step of its episode."""
        storage = self.storage
        last = self.state["last_step"][self.state["slot"][indices]]
        remaining = (last - indices) % storage.capacity // storage.num_envs
        ahead = torch.minimum((uniform * (remaining + 1)).long(), remaining)
        return (indices + ahead * storage.num_envs) % storage.capacity

    def _read(self, name: str, window: Tensor) -> Tensor:
        return self.storage.read(name, window.flatten()).view(window.shape)

    def _goal_below_wrappers(self, indices: Tensor) -> np.ndarray:
        """Return the goals that these steps achieved, in the form that `compute_reward` takes."""
        if f"{INFO}0/goals" not in self.storage.steps.columns:
            return self.task.to_env_values(_on_host(self.storage.read(f"next_{ACHIEVED}", indices))[:, 0])
        steps = self._goal_steps(indices)
        return steps.at_last_frame(steps.achieved)

    def _relabel(self, window: Tensor, source: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rewards and terminations [batch, n] for the goals of `source`, and which rows are known."""
        indices = window.flatten()
        steps = self._goal_steps(indices)
        goal = self._goal_below_wrappers(source).repeat(window.shape[1], axis=0)
        goal = np.broadcast_to(goal[:, None], steps.achieved.shape)
        computed, new, gap = steps.compute(goal)
        ends, is_uncertain = self.endings.for_goal(_on_host(indices), steps, goal, gap)
        is_played = steps.is_played & (ends.cumsum(1) == ends)  # up to the first frame that ends the episode
        reward = steps.through_wrappers(apply_affine(new, computed, steps.reward, self.reward_fit.scale()), is_played)
        terminated = ends.any(1)
        is_unknown = (is_uncertain & is_played).any(1)
        if ends.shape[1] > 1:  # the real goal may have ended a step before the frames that the new one needs
            was_cut_short = ~steps.is_played[:, -1] & _on_host(self._read("terminated", indices))
            is_unknown |= was_cut_short & ~terminated
        results = {
            "reward": reward.astype(np.float32).reshape(window.shape),
            "terminated": terminated.reshape(window.shape),
            "is_known": ~is_unknown.reshape(window.shape).any(1),
        }
        on_device = to_device(results, self.storage.learning_device)
        return on_device["reward"], on_device["terminated"], on_device["is_known"]


def _on_host(tensor: Tensor) -> np.ndarray:
    return host_copy(tensor).numpy(force=True)
