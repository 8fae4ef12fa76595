"""Holds many episodes as columns. A batched simulator finishes thousands in a rollout, too many for an object each."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rltrain.envs.vector import Episode


@dataclass(frozen=True, eq=False)
class EpisodeTable(Sequence[Episode]):
    """It has a column for each field of `Episode`. A measure is NaN in the episodes that lack it."""

    env: np.ndarray
    returns: np.ndarray  # [episodes, agents]
    team_return: np.ndarray
    length: np.ndarray
    measures: dict[str, np.ndarray]

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> "EpisodeTable":
        if isinstance(episodes, EpisodeTable):
            return episodes
        names = {name: None for episode in episodes for name in episode.measures}
        measures = {name: np.array([each.measures.get(name, np.nan) for each in episodes], float) for name in names}
        env, returns, team_return, length = (np.array([each[field] for each in episodes]) for field in range(4))
        return cls(env, returns, team_return, length, measures)

    def __len__(self) -> int:
        return len(self.env)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        fields = (column[index].tolist() for column in (self.env, self.returns, self.team_return, self.length))
        measures = {name: value for name, each in self.measures.items() if not math.isnan(value := float(each[index]))}
        return Episode._make([*fields, measures])


def joined(parts: Iterable[Sequence[Episode]]) -> Sequence[Episode]:
    """Return the episodes of all the parts, in order."""
    filled = [part for part in parts if part]
    if len(filled) < 2:
        return filled[0] if filled else []
    tables = list(map(EpisodeTable.of, filled))
    columns = zip(*((table.env, table.returns, table.team_return, table.length) for table in tables))
    env, returns, team_return, length = map(np.concatenate, columns)
    measures = {
        name: np.concatenate([table.measures.get(name, np.full(len(table), np.nan)) for table in tables])
        for name in {name: None for table in tables for name in table.measures}
    }
    return EpisodeTable(env, returns, team_return, length, measures)
