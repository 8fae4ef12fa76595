"""Gathers one rollout, a step at a time."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.data.rollout import Rollout
from rltrain.envs.vector import Step, with_same_names
from rltrain.maths.trees import Tensors
from rltrain.runtime.transfers import Group
from rltrain.spaces.observations import Arrays


class RolloutBuffer:
    """Starts from the `observation` that the first action is taken on. Values are [envs, agents, ...]."""

    def __init__(self, observation: Arrays) -> None:
        self.first = observation
        self.states: list[Tensors] = []  # the hidden state before each step
        self.actions: list[Tensor] = []
        self.steps: list[Step] = []

    def columns(self) -> list[Group]:
        """Stack the envs' outputs where they already are: in NumPy, or on a simulator's device."""
        observations, next_observations, reward, terminated, truncated, infos, _, valid = zip(*self.steps)
        is_numpy = isinstance(reward[0], np.ndarray)
        stack: Any = np.array if is_numpy else torch.stack
        outcomes = {"reward": stack(reward), "terminated": stack(terminated), "truncated": stack(truncated)}
        if valid[0] is not None:
            outcomes["valid"] = stack(valid)
        needs_bootstrap = outcomes["truncated"].any(2)
        needs_bootstrap[-1] = True
        outcomes["steps"], outcomes["envs"] = np.nonzero(needs_bootstrap) if is_numpy else torch.where(needs_bootstrap)
        fields = (self.first, *observations[:-1]), next_observations, with_same_names(infos, reward)
        return [*({name: stack([row[name] for row in rows]) for name in rows[0]} for rows in fields), outcomes]

    def finish(self, observation: Tensors, next_observation: Tensors, info: Tensors, outcomes: Tensors) -> Rollout:
        """Build the rollout from the `columns`, once they are on the device."""
        return Rollout(
            observation=observation,
            action=torch.stack(self.actions),
            reward=outcomes["reward"],
            terminated=outcomes["terminated"],
            truncated=outcomes["truncated"],
            next_observation=next_observation,
            info=info,
            state=self.states[0],
            bootstrap_indices=(outcomes["steps"], outcomes["envs"]),
            states=tuple(self.states),
            valid=outcomes.get("valid", observation.get("alive")),
        )
