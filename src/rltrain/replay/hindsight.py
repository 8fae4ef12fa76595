"""Hindsight experience replay (Andrychowicz et al. 2017): a step is replayed as if its goal were one reached later."""

import logging
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from rltrain.engine.randomness import Random
from rltrain.errors import InputError
from rltrain.maths.trees import Tensors, tree_map
from rltrain.replay.rollout import Rollout
from rltrain.replay.samplers import Transitions, following_steps
from rltrain.replay.storage import Storage
from rltrain.spaces.agents import Spaces
from rltrain.spaces.nested import describe_space

log = logging.getLogger("rltrain")

ACHIEVED = "observation.achieved_goal"
DESIRED = "observation.desired_goal"
# After this many steps, of which over a tenth were paid otherwise than the task says, the user is warned.
STEPS_TO_COMPARE = 100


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


class GoalTask(Protocol):
    """What the env says about any goals. Both are [batch, goal size], and the results [batch]."""

    def reward(self, achieved: Tensor, desired: Tensor) -> Tensor: ...

    def terminated(self, achieved: Tensor, desired: Tensor) -> Tensor | None:
        """None if the env does not say."""


class HindsightSampler:
    """Of every `goals` + 1 transitions, `goals` get a goal that their episode achieved at that step or a later one.

    Where the env does not say which goals end an episode, reaching one does if it has done so every time so far.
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
        self.compared = 0
        self.mispaid = 0

        def zeros(size: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(size, dtype=dtype, device=storage.device)

        self.state: Tensors = {
            "episodes": zeros(storage.num_envs, torch.int64),  # how many each env has begun
            "slot": zeros(storage.capacity, torch.int64),  # for each step, its episode's place in "last_step"
            "last_step": zeros(storage.capacity, torch.int64),  # the number of each episode's latest step
            "failed": zeros(storage.capacity, torch.bool),  # whether a step terminated whatever its goal was
            "ended_at_goal": zeros(1, torch.bool),
            "went_past_goal": zeros(1, torch.bool),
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
        state["failed"][indices] = self._failures(rollout).to(storage.device)

    def _failures(self, rollout: Rollout) -> Tensor:
        """[steps × envs]. It also notes what reaching a goal has done to an episode."""
        achieved = rollout.next_observation[ACHIEVED].flatten(0, 2)
        desired = rollout.observation[DESIRED].flatten(0, 2)
        terminated = rollout.terminated.flatten()
        is_real = rollout.observation.get("alive", torch.ones_like(terminated)).flatten()
        reward, reached = self._reward_and_reached(achieved, desired)
        self._compare_rewards(reward[is_real], rollout.reward.flatten()[is_real])
        if (ends := self.task.terminated(achieved, desired)) is not None:
            return terminated & ~ends
        # A dense reward does not tell when a goal is near enough.
        reached = (reached | (rollout.info["is_success"].flatten() == 1)) & is_real
        device = self.storage.device
        self.state["ended_at_goal"] |= (reached & terminated).any().to(device)
        self.state["went_past_goal"] |= (reached & ~rollout.done.flatten()).any().to(device)
        return terminated & ~reached

    def _reward_and_reached(self, achieved: Tensor, desired: Tensor) -> tuple[Tensor, Tensor]:
        """A goal is reached where the reward is that for being exactly there."""
        reward, best = self.task.reward(torch.cat([achieved, desired]), torch.cat([desired, desired])).chunk(2)
        return reward, reward >= best

    def _compare_rewards(self, computed: Tensor, paid: Tensor) -> None:
        if self.compared >= STEPS_TO_COMPARE:
            return
        self.compared += len(paid)
        self.mispaid += int((~torch.isclose(computed, paid, rtol=1e-3, atol=1e-5)).sum())
        if self.compared >= STEPS_TO_COMPARE and self.mispaid > self.compared / 10:
            log.warning(
                "compute_reward disagrees with the env's own reward on %s of %s steps, so algo.her learns from two "
                "tasks. Make it include every term, and any wrapper's change.",
                self.mispaid,
                self.compared,
            )

    def __call__(self, indices: Tensor, weight: Tensor) -> Transitions:
        """Both are [batch]. As in `NStepSampler`, but a new goal's rewards and endings are worked out anew."""
        storage = self.storage
        device = storage.learning_device
        choice, how_far = self.random.uniform(2, len(indices))
        is_relabelled = (choice < self.share)[:, None]
        goal = self._later_goal(indices, how_far.to(storage.device))

        later, is_stored = following_steps(storage, indices, self.n_step - 1)
        window = torch.cat([indices[:, None], later], dim=1)  # [batch, n]
        reward, terminated = self._outcomes(window, goal)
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

    def _later_goal(self, indices: Tensor, uniform: Tensor) -> Tensor:
        """[batch, goal size]: what was achieved after a step from each of these to its episode's latest."""
        storage = self.storage
        last = self.state["last_step"][self.state["slot"][indices]]
        remaining = (last - indices) % storage.capacity // storage.num_envs
        ahead = torch.minimum((uniform * (remaining + 1)).long(), remaining)
        return storage.read(f"next_{ACHIEVED}", (indices + ahead * storage.num_envs) % storage.capacity).squeeze(1)

    def _read(self, name: str, window: Tensor) -> Tensor:
        return self.storage.read(name, window.flatten()).view(window.shape)

    def _outcomes(self, window: Tensor, goal: Tensor) -> tuple[Tensor, Tensor]:
        """The rewards and terminations [batch, n] of these steps, had each row's goal been `goal`."""
        state = self.state
        achieved = self.storage.read(f"next_{ACHIEVED}", window.flatten()).squeeze(1)
        desired = goal.repeat_interleave(window.shape[1], dim=0)
        reward, reached = self._reward_and_reached(achieved, desired)
        if (ends := self.task.terminated(achieved, desired)) is None:
            ends = reached & (state["ended_at_goal"] & ~state["went_past_goal"]).to(reached.device)
        return reward.view(window.shape), ends.view(window.shape) | state["failed"][window].to(ends.device)
