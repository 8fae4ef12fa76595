"""The interface that every batch of envs gives the runner."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rltrain.envs.restore.calls import Call
from rltrain.envs.scripts.seats import SeatScripts
from rltrain.errors import InputError
from rltrain.spaces.agents import Spaces
from rltrain.spaces.observations import Arrays


class Episode(NamedTuple):
    """A whole episode as the env scored it, before any wrapper."""

    env: int
    returns: list[float]  # one for each agent
    team_return: float
    length: int
    measures: dict[str, float] = {}  # noqa: RUF012  from the info: "success_rate" and "info/KEY"


class Step(NamedTuple):
    """One step of all envs. Arrays are [envs, agents, ...], are never overwritten, and are tensors on a device."""

    observation: Arrays  # to act on next: after a reset where an episode ended
    next_observation: Arrays  # what the action led to, before any reset
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    info: Arrays  # the factory's `info_keys` and goal columns; NaN where the env gave none
    episodes: list[Episode]  # the episodes that ended, unless the envs report them through `take_episodes`
    valid: np.ndarray | None = None  # false where the step was idle. It is None unless `spaces.has_idle_steps`


def with_same_names(infos: Sequence[Arrays], rows: Sequence[Any]) -> list[Arrays]:
    """Fill each info with NaN for the entries that only other infos have. Its entry in `rows` gives its env count."""
    examples = {name: column for info in infos for name, column in info.items()}
    return [
        {name: info[name] if name in info else _absent(column, len(row)) for name, column in examples.items()}
        for info, row in zip(infos, rows)
    ]


def _absent(like: Any, count: int) -> Any:
    shape = (count, *like.shape[1:])
    return np.full(shape, np.nan, np.float32) if isinstance(like, np.ndarray) else like.new_full(shape, np.nan)


class Restored(NamedTuple):
    observation: Arrays | None  # for the caller to compare with the saved one; None if the episodes are lost
    difference: str | None = None  # anything else that is not as it was saved, in words


class VectorEnv(ABC):
    spaces: Spaces
    num_envs: int
    tensor_device: Any = None  # of a simulator that works in torch
    uses_other_cores = False  # whether stepping runs on further threads or processes
    stays_finite = False  # whether finite actions are known to give finite observations and rewards

    @property
    def is_on_host(self) -> bool:
        return self.tensor_device is None or self.tensor_device.type == "cpu"

    @abstractmethod
    def reset(self, seed: int) -> Arrays:
        """Start every env on its own random stream, split from `seed`."""

    @abstractmethod
    def step(self, actions: Any) -> Step:
        """Take actions [envs, agents, size], which the caller will not change afterwards."""

    @abstractmethod
    def save(self) -> list[dict[str, Any]]:
        """Return the state of each env, as plain values and arrays."""

    @abstractmethod
    def restore(self, saved: list[dict[str, Any]]) -> Restored:
        """Restore the state that `save` returned."""

    def take_episodes(self) -> Sequence[Episode]:
        """Return the episodes that ended since the last call, for envs where finding them at each step needs a sync."""
        return []

    def take_log(self) -> dict[str, tuple[float, int]]:
        """Return the sum and the count of each number that a simulator has logged since the last call."""
        return {}

    def info_names(self) -> list[str]:
        """Return the names of the entries in the latest info."""
        return []

    def set_progress(self, step: int, total_steps: int) -> bool:
        """Call `set_progress` on every env and wrapper that has it. Return whether any does."""
        return False

    def ask_about_goals(self, method: str, *arguments: Any) -> Any:
        """Call a method of the first env's `GoalMethods`. Only envs whose factory `records_goals` have those."""
        raise NotImplementedError

    def scripted_action(self) -> Any:
        """Return the actions [envs, agents, size] that the factory's `script` would take now. Call it once a step."""
        raise NotImplementedError

    def seat_scripts(self, by_env: Mapping[int, SeatScripts]) -> None:
        """Seat the factory's `players` in these envs, whose games have just begun. They then move in those seats."""
        raise NotImplementedError

    def call_all(self, call: Call) -> list[Any]:
        """Make a call on every env, and return the results. A resume repeats the call, since it may change the envs."""
        raise InputError(f"these envs are not Python objects, so they have no {call.name}. Use env.backend=sync.")

    def restore_lasting_state(self, saved: list[dict[str, Any]]) -> None:  # noqa: B027
        """Restore only the state that outlives a reset. It is called when the episodes cannot be restored."""

    def fingerprints(self) -> list[dict[str, int]]:
        """Return checksums of each env's Python attributes."""
        return []

    @abstractmethod
    def close(self) -> None: ...
