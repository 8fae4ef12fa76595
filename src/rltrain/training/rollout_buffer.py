"""Room for one rollout, filled a step at a time."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.engine.devices import to_device
from rltrain.envs.vector import Step
from rltrain.maths.trees import Tensors
from rltrain.replay.rollout import Rollout
from rltrain.spaces.observations import Arrays


class RolloutBuffer:
    """It is allocated at the first step, where that step's values are: in NumPy, or on a simulator's own device."""

    def __init__(self, horizon: int, state: Tensors) -> None:
        self.horizon = horizon
        self.state = state
        self.states: list[Tensors] = []  # before each step
        self.actions: list[Tensor] = []

    def add(self, observation: Arrays, action: Tensor, step: Step) -> None:
        """`action` was taken on `observation`, and led to `step`. All are [envs, agents, ...]."""
        index = len(self.actions)
        if not index:
            self.observation = self._allocate(observation)
            self.next_observation = self._allocate(observation)
            self.info = self._allocate(step.info)
            self.outcomes = self._allocate(
                {"reward": step.reward, "terminated": step.terminated, "truncated": step.truncated}
            )
        self.actions.append(action)
        for name, values in observation.items():
            self.observation[name][index] = values
            self.next_observation[name][index] = step.next_observation[name]
        for name, values in step.info.items():
            self.info[name][index] = values
        self.outcomes["reward"][index] = step.reward
        self.outcomes["terminated"][index] = step.terminated
        self.outcomes["truncated"][index] = step.truncated

    def _allocate(self, examples: dict[str, Any]) -> dict[str, Any]:
        return {
            name: np.empty((self.horizon, *example.shape), example.dtype)
            if isinstance(example, np.ndarray)
            else example.new_empty(self.horizon, *example.shape)
            for name, example in examples.items()
        }

    def finish(self, device: torch.device) -> Rollout:
        needs_bootstrap = self.outcomes["truncated"].any(2)
        needs_bootstrap[-1] = True
        where = np.where if isinstance(needs_bootstrap, np.ndarray) else torch.where
        steps, envs = to_device(dict(zip(("steps", "envs"), where(needs_bootstrap))), device).values()
        return Rollout(
            observation=to_device(self.observation, device),
            action=torch.stack(self.actions),
            next_observation=to_device(self.next_observation, device),
            info=to_device(self.info, device),
            state=self.state,
            bootstrap_indices=(steps, envs),
            states=tuple(self.states),
            **to_device(self.outcomes, device),
        )
