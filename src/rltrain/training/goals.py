"""Asks an env about goals that it never had, for hindsight."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.envs.batched.values import torch_type
from rltrain.envs.vector import VectorEnv
from rltrain.errors import InputError, RunError
from rltrain.replay.hindsight import DESIRED


class EnvGoals:
    """Its `compute_reward` and `compute_terminated`, as Gymnasium-Robotics defines them, on batches."""

    def __init__(self, envs: VectorEnv) -> None:
        self.envs = envs
        self.part = next(part for part in envs.spaces.observations[0] if part.field == DESIRED)
        trial = torch.zeros(3, *self.part.shape)
        try:
            rewards = self._ask("compute_reward", trial, trial)
        except RunError as error:
            raise InputError(f"{error}\nalgo.her calls compute_reward on batches of goals, with empty infos.") from None
        if rewards is None:
            raise InputError(
                "algo.her needs the env's compute_reward(achieved, desired, info) to give one reward for each of a "
                "batch of goals. Add that method, or compare the goals along their last axis."
            )
        try:
            self.says_what_ends = self._ask("compute_terminated", trial, trial) is not None
        except RunError:  # few are written for batches
            self.says_what_ends = False

    def reward(self, achieved: Tensor, desired: Tensor) -> Tensor:
        if (rewards := self._ask("compute_reward", achieved, desired)) is None:
            raise RunError(f"compute_reward did not give {len(achieved)} rewards for as many goals.")
        return rewards.float()

    def terminated(self, achieved: Tensor, desired: Tensor) -> Tensor | None:
        ends = self._ask("compute_terminated", achieved, desired) if self.says_what_ends else None
        return None if ends is None else ends.bool()

    def _ask(self, method: str, achieved: Tensor, desired: Tensor) -> Tensor | None:
        """[batch]; or None if there is no such method, or it gave anything else."""
        count = len(achieved)
        infos = np.full(count, {}, object)
        answer = self.envs.call(method, self._raw(achieved), self._raw(desired), infos)
        if answer is NotImplemented or tuple(np.shape(answer)) not in ((count,), (count, 1)):
            return None
        values = answer if isinstance(answer, Tensor) else torch.tensor(np.asarray(answer, np.float32))
        return values.reshape(count).to(achieved.device)

    def _raw(self, goals: Tensor) -> Any:
        """From [batch, size], as they are stored, to what the env gave."""
        space = self.part.space
        device = self.envs.tensor_device
        goals = goals.to(device or "cpu").reshape(len(goals), *space.shape)
        if self.part.kind == "categorical":
            goals = goals + torch.tensor(np.asarray(space.start)).to(goals)
        goals = goals.to(torch_type(space.dtype), copy=True)
        return goals if device else goals.numpy()
