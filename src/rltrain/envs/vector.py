"""The interface that every batch of envs gives the runner."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from rltrain.spaces.agents import Spaces
from rltrain.spaces.observations import Arrays


class Episode(NamedTuple):
    """A whole episode as the env scored it, before any wrapper."""

    env: int
    returns: list[float]  # one for each agent
    team_return: float
    length: int


class Step(NamedTuple):
    """Arrays are [envs, agents, ...], and are never written to again."""

    observation: Arrays  # to act on next: after a reset where an episode ended
    next_observation: Arrays  # what the action led to, before any reset
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    info: Arrays  # the factory's `info_keys`; NaN where the env gave none
    episodes: list[Episode]


class Restored(NamedTuple):
    observation: Arrays  # for the caller to compare with the saved one
    difference: str | None = None  # anything else that is not as it was saved, in words


class VectorEnv(ABC):
    spaces: Spaces
    num_envs: int

    @abstractmethod
    def reset(self, seed: int) -> Arrays:
        """Start every env on its own random stream, split from `seed`."""

    @abstractmethod
    def step(self, actions: np.ndarray) -> Step:
        """Take actions [envs, agents, size], which the caller will not change afterwards."""

    @abstractmethod
    def save(self) -> list[dict[str, Any]]:
        """The state of each env, as plain values and arrays."""

    @abstractmethod
    def restore(self, saved: list[dict[str, Any]]) -> Restored:
        """Go back to a saved state."""

    def restore_lasting_state(self, saved: list[dict[str, Any]]) -> None:  # noqa: B027
        """Where the episodes cannot be restored: take back only what outlives a reset."""

    def fingerprints(self) -> list[dict[str, int]]:
        """Checksums of what each env holds in Python."""
        return []

    @abstractmethod
    def close(self) -> None: ...
