"""Accumulates the `info` entries that `log.info` names, for native backends, whose infos are arrays over the envs."""

import copy
from typing import Any

from rltrain.envs.episode_info import InfoTally, Reductions
from rltrain.spaces.observations import Arrays


class InfoTallies:
    def __init__(self, reductions: Reductions, num_envs: int) -> None:
        self.reductions = reductions
        # An entry is None if nothing is tallied for that env's current episode.
        self.tallies: list[InfoTally | None] = [None] * num_envs

    def begin_episode(self, index: int) -> None:
        self.tallies[index] = InfoTally(self.reductions) if self.reductions else None

    def add(self, info: Arrays) -> None:
        for index, tally in enumerate(self.tallies):
            if tally is not None:
                tally.add([{key: values[index] for key, values in info.items()}])

    def result(self, index: int) -> dict[str, float]:
        tally = self.tallies[index]
        return {} if tally is None else tally.result()

    def save(self, index: int) -> dict[str, Any]:
        tally = self.tallies[index]
        return {} if tally is None else {"tally": copy.deepcopy(vars(tally))}

    def restore(self, index: int, saved: dict[str, Any]) -> None:
        """Restore one env's tally. If the resume has changed `log.info`, the episode in progress reports no entries."""
        self.tallies[index] = None
        if "tally" in saved and saved["tally"]["reductions"] == self.reductions:
            self.tallies[index] = tally = InfoTally(self.reductions)
            vars(tally).update(copy.deepcopy(saved["tally"]))
