"""The interface that a single env has inside rltrain: every value is a list with one entry for each agent."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from rltrain.spaces.agents import Spaces

Options = dict[str, Any] | None


class AdapterStep(NamedTuple):
    observations: list[Any]  # None for an absent agent
    rewards: Sequence[float]
    terminated: Sequence[bool]  # true for an absent agent
    truncated: Sequence[bool]
    infos: list[Any]
    over: bool  # whether the episode has ended for all agents, so that the env needs a reset


class Adapter(ABC):
    """`spaces` starts as what is known before a reset. `describe_env` adds the rest."""

    env: Any
    spaces: Spaces

    @abstractmethod
    def reset(self, seed: int | None, options: Options = None) -> tuple[list[Any], list[Any]]:
        """Start an episode, and return the observations and the infos."""

    def reset_env(self, seed: int | None, options: Options) -> Any:
        """Call the env's `reset`. It need not take `options` unless there are any, and it may change its copy."""
        return self.env.reset(seed=seed) if options is None else self.env.reset(seed=seed, options=deepcopy(options))

    @abstractmethod
    def step(self, actions: list[Any]) -> AdapterStep: ...

    @abstractmethod
    def scores(self) -> tuple[list[float], float]:
        """Return each agent's return and the team's, for the episode so far and before any reward wrapper."""

    def acts_next(self, agent: Any) -> bool:
        """Return whether an agent that was absent for the last step has joined. Only PettingZoo envs allow that."""
        return False

    def state(self) -> np.ndarray:
        return np.ravel(self.env.unwrapped.state())


class AdapterWrapper(Adapter):
    """Delegates to another adapter. A subclass overrides `reset` and `step` to observe them."""

    def __init__(self, inner: Adapter) -> None:
        self.inner = inner
        self.env = inner.env
        self.spaces = inner.spaces

    def scores(self) -> tuple[list[float], float]:
        return self.inner.scores()

    def acts_next(self, agent: Any) -> bool:
        return self.inner.acts_next(agent)
