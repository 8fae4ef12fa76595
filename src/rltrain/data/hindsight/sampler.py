"""Hindsight experience replay (Andrychowicz et al. 2017): a step is replayed as if its goal were one reached later."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rltrain.data.hindsight.goal_evidence import Endings, RewardFit
from rltrain.data.hindsight.goal_steps import ACHIEVED, DESIRED, GoalSteps, GoalTask, along_line
from rltrain.data.replay.samplers import Transitions, following_steps
from rltrain.data.replay.storage import INFO, Storage
from rltrain.data.rollout import Rollout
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


class HindsightSampler:
    """Of every `goals` + 1 transitions, `goals` get a goal that their episode achieved at that step or a later one.

    A transition keeps its real goal where nothing shows what the env would have done with the new one.
    """

    def __init__(
        self,
        storage: Storage,
        task: GoalTask,
        goals: int,
        gamma: float,
        n_step: int,
        normalize_reward: Callable[[Tensor], Tensor],
        random: Random,
    ) -> None:
        self.storage = storage
        self.task = task
        self.share = goals / (goals + 1)
        self.gamma = gamma
        self.n_step = n_step
        self.normalize_reward = normalize_reward
        self.random = random
        self.reward_fit = RewardFit()
        self.endings = Endings(storage.capacity)

        def zeros(size: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(size, dtype=dtype, device=storage.device)

        self.state: Tensors = {
            "episodes": zeros(storage.num_envs, torch.int64),  # how many each env has begun
            "slot": zeros(storage.capacity, torch.int64),  # for each step, its episode's place in "last_step"
            "last_step": zeros(storage.capacity, torch.int64),  # the number of each episode's latest step
            **self.reward_fit.state,
            **self.endings.state,
        }

    def add(self, rollout: Rollout) -> None:
        """Call it once the storage has the rollout."""
        storage = self.storage
        state = self.state
        numbers = torch.arange(storage.written - rollout.reward.numel(), storage.written, device=storage.device)
        indices = numbers % storage.capacity
        begins = ~storage.steps.columns["follows"][indices].view(-1, storage.num_envs)
        episodes = state["episodes"] + begins.cumsum(0)
        state["episodes"].copy_(episodes[-1])
        # An env has no more episodes in the storage than steps, so no two share a slot.
        slots = (episodes.flatten() * storage.num_envs + numbers % storage.num_envs) % storage.capacity
        state["slot"][indices] = slots
        state["last_step"].scatter_reduce_(0, slots, numbers, "amax")

        is_real = slice(None) if rollout.valid is None else _on_host(rollout.valid).ravel()
        outcomes = rollout.terminated, rollout.done, rollout.info["is_success"]
        real_indices = _on_host(indices)[is_real]
        if len(real_indices):
            steps = self._goal_steps(torch.from_numpy(real_indices).to(storage.device))
            if self.reward_fit.frames < FRAMES_TO_CHECK:
                steps.check_that_success_is_not_read()
            computed, _, gap = steps.compute(steps.desired)
            self.reward_fit.add(computed[steps.is_played], steps.reward[steps.is_played])
            self.endings.add(real_indices, steps, gap, *(_on_host(each).ravel()[is_real] for each in outcomes))

    def _goal_steps(self, indices: Tensor) -> GoalSteps:
        storage = self.storage
        goals = torch.cat([storage.read(name, indices) for name in (f"next_{ACHIEVED}", DESIRED, f"next_{DESIRED}")], 1)
        columns = {name: _on_host(column)[:, 0] for name, column in storage.info(indices).items()}
        return GoalSteps(self.task, columns, _on_host(goals), _on_host(storage.read("reward", indices))[:, 0])

    def __call__(self, indices: Tensor, weight: Tensor) -> Transitions:
        """Both are [batch]. As in `NStepSampler`, but a new goal's rewards and endings are worked out anew."""
        storage = self.storage
        device = storage.learning_device
        choice, how_far = self.random.uniform(2, len(indices))
        source = self._later_step(indices, how_far.to(storage.device))
        goal = storage.read(f"next_{ACHIEVED}", source).squeeze(1)

        later, is_stored = following_steps(storage, indices, self.n_step - 1)
        # A step beyond the episode counts for nothing, and may not have been written, so the first stands in for it.
        window = torch.cat([indices[:, None], torch.where(is_stored, later, indices[:, None])], dim=1)  # [batch, n]
        reward, terminated, is_known = self._outcomes(window, source)
        is_relabelled = ((choice < self.share) & is_known)[:, None]
        reward = torch.where(is_relabelled, reward, self._read("reward", window))
        terminated = torch.where(is_relabelled, terminated, self._read("terminated", window))
        goes_on = (is_stored.to(device) & ~terminated[:, :-1]).cumprod(1) > 0
        further = goes_on.sum(1, keepdim=True)
        steps = torch.arange(self.n_step, device=device)
        reward = torch.where(steps <= further, self.gamma**steps * self.normalize_reward(reward), 0).sum(1)
        discount = (self.gamma ** (further + 1) * ~terminated.gather(1, further)).squeeze(1)

        last = window.gather(1, further.to(storage.device)).squeeze(1)
        stored = storage.observations(indices), storage.read("action", indices), storage.next_observations(last)
        observation, action, next_observation = tree_map(lambda tensor: tensor.squeeze(1), stored)
        for seen in (observation, next_observation):
            seen[DESIRED] = torch.where(is_relabelled, goal, seen[DESIRED])
        return Transitions(observation, action, reward, discount, next_observation, weight)

    def _later_step(self, indices: Tensor, uniform: Tensor) -> Tensor:
        """Draw the index of a step from each of these to its episode's latest."""
        storage = self.storage
        last = self.state["last_step"][self.state["slot"][indices]]
        remaining = (last - indices) % storage.capacity // storage.num_envs
        ahead = torch.minimum((uniform * (remaining + 1)).long(), remaining)
        return (indices + ahead * storage.num_envs) % storage.capacity

    def _read(self, name: str, window: Tensor) -> Tensor:
        return self.storage.read(name, window.flatten()).view(window.shape)

    def _goal_below_wrappers(self, indices: Tensor) -> np.ndarray:
        """Return what these steps achieved, as `compute_reward` takes it."""
        if f"{INFO}0/goals" not in self.storage.steps.columns:
            return self.task.as_given(_on_host(self.storage.read(f"next_{ACHIEVED}", indices))[:, 0])
        steps = self._goal_steps(indices)
        return steps.at_last_frame(steps.achieved)

    def _outcomes(self, window: Tensor, source: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rewards and terminations [batch, n] for the goals that the `source` steps achieved.

        The third result says for which rows [batch] those are known.
        """
        indices = window.flatten()
        steps = self._goal_steps(indices)
        goal = self._goal_below_wrappers(source).repeat(window.shape[1], axis=0)
        goal = np.broadcast_to(goal[:, None], steps.achieved.shape)
        computed, new, gap = steps.compute(goal)
        ends, is_open = self.endings.for_goal(_on_host(indices), steps, goal, gap)
        is_played = steps.is_played & (ends.cumsum(1) == ends)  # up to the first frame that ends the episode
        reward = steps.through_wrappers(along_line(new, computed, steps.reward, self.reward_fit.scale()), is_played)
        terminated = ends.any(1)
        is_unknown = (is_open & is_played).any(1)
        if ends.shape[1] > 1:  # the real goal may have ended a step before the frames that the new one needs
            was_cut_short = ~steps.is_played[:, -1] & _on_host(self._read("terminated", indices))
            is_unknown |= was_cut_short & ~terminated
        found = {
            "reward": reward.astype(np.float32).reshape(window.shape),
            "terminated": terminated.reshape(window.shape),
            "is_known": ~is_unknown.reshape(window.shape).any(1),
        }
        arrived = to_device(found, self.storage.learning_device)
        return arrived["reward"], arrived["terminated"], arrived["is_known"]


def _on_host(tensor: Tensor) -> np.ndarray:
    return host_copy(tensor).numpy(force=True)
