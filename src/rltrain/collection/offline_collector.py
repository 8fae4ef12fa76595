"""Replaces the envs and their collector for an algorithm that learns from a dataset alone."""

from typing import Any

import torch

from rltrain.collection.collector import Collector
from rltrain.data.rollout import Rollout
from rltrain.envs.restore.calls import Call
from rltrain.envs.vector import Restored, Step, VectorEnv
from rltrain.errors import InputError
from rltrain.spaces.agents import Spaces
from rltrain.spaces.observations import Arrays


class NoEnvs(VectorEnv):
    num_envs = 1

    def __init__(self, spaces: Spaces) -> None:
        self.spaces = spaces

    def reset(self, seed: int) -> Arrays:
        return self.spaces.blank(1)

    def step(self, actions: Any) -> Step:
        raise TypeError("an offline algorithm takes no env steps.")

    def call_all(self, call: Call) -> list[Any]:
        raise InputError(f"an offline algorithm trains on no envs, so there are none to call {call.name} on.")

    def save(self) -> list[dict[str, Any]]:
        return []

    def restore(self, saved: list[dict[str, Any]]) -> Restored:
        return Restored(self.spaces.blank(1))

    def close(self) -> None:
        """Do nothing, since there is nothing to release."""


class OfflineCollector(Collector):
    def collect(self, horizon: int) -> Rollout:
        """Return a rollout of this length with no data, so that steps are counted as in any other run."""
        zeros = torch.zeros(horizon, 1, 1)
        never = zeros.bool()
        nowhere = torch.zeros(0, dtype=torch.int64)
        return Rollout({}, zeros[..., None], zeros, never, never, {}, {}, {}, (nowhere, nowhere))
