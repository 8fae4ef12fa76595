"""The interface that a single env has inside rltrain: every value is a list with one entry for each agent."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rltrain.spaces.agents import Spaces


class AdapterStep(NamedTuple):
    observations: list[Any]  # None for an absent agent
    rewards: Sequence[float]
    terminated: Sequence[bool]  # true for an absent agent
    truncated: Sequence[bool]
    infos: list[Any]
    over: bool  # the env needs a reset


class Adapter(ABC):
    """`spaces` holds what is known before a reset: `describe` in factory.py adds the rest."""

    env: Any
    spaces: Spaces

    @abstractmethod
    def reset(self, seed: int | None) -> tuple[list[Any], list[Any]]:
        """Observations and infos."""

    @abstractmethod
    def step(self, actions: list[Any]) -> AdapterStep: ...

    @abstractmethod
    def scores(self) -> tuple[list[float], float]:
        """The episode's raw return so far: each agent's, and the team's."""

    def acts_next(self, agent: Any) -> bool:
        """Asked about an agent that was absent for the last step. Only in PettingZoo's envs can one join."""
        return False

    def state(self) -> np.ndarray:
        return np.ravel(self.env.unwrapped.state())


class AdapterWrapper(Adapter):
    """Passes everything on to another adapter. A subclass watches `reset` and `step`."""

    def __init__(self, inner: Adapter) -> None:
        self.inner = inner
        self.env = inner.env
        self.spaces = inner.spaces

    def scores(self) -> tuple[list[float], float]:
        return self.inner.scores()

    def acts_next(self, agent: Any) -> bool:
        return self.inner.acts_next(agent)
