"""Computes the metrics of a set of episodes, and warns about a requested metric that no episode gives."""

import logging
from collections.abc import Callable, Collection, Sequence

import numpy as np

from rltrain.config.settings import RunSettings
from rltrain.envs.episode_info import SUCCESS_KEYS, SUCCESS_MEASURES
from rltrain.envs.episode_table import EpisodeTable
from rltrain.envs.vector import Episode
from rltrain.spaces.agents import Spaces

log = logging.getLogger("rltrain")


def gives_success(episodes: Sequence[Episode]) -> bool:
    return not EpisodeTable.of(episodes).measures.keys().isdisjoint(SUCCESS_MEASURES)


def measures_by_name(episodes: Sequence[Episode], rates_success: bool = False) -> dict[str, np.ndarray]:
    """Return each measure's value in every episode, or NaN. A missing success is 0, since many envs omit failures."""
    table = EpisodeTable.of(episodes)
    if not (rates_success or gives_success(table)):
        return table.measures
    successes = {name: table.measures.get(name, np.zeros(len(table))) for name in SUCCESS_MEASURES}
    return table.measures | {name: np.where(np.isnan(column), 0, column) for name, column in successes.items()}


def episode_metrics(
    prefix: str, episodes: Sequence[Episode], spaces: Spaces, rates_success: bool = False
) -> dict[str, float]:
    """Return the tags to log. `return` is the mean over agents. `rates_success` always adds a success rate."""
    if not episodes:
        return {}
    table = EpisodeTable.of(episodes)
    returns = table.returns
    by_episode = returns.mean(axis=1)
    metrics = {
        "return": returns.mean(),
        "return_std": (by_episode - by_episode[0]).std(ddof=len(episodes) > 1),  # so equal returns give exactly 0
        "length": table.length.mean(),
        "count": len(episodes),
    }
    if spaces.layout != "single":
        metrics["team_return"] = table.team_return.mean()
        metrics |= {f"return/{agent}": mean for agent, mean in zip(spaces.agents, returns.mean(axis=0))}
    metrics |= {name: np.nanmean(values) for name, values in measures_by_name(table, rates_success).items()}
    return {f"{prefix}/{name}": float(value) for name, value in metrics.items()}


class MissingMeasures:
    """Warns once about each requested measure that the first episodes lack."""

    def __init__(self, settings: RunSettings) -> None:
        self.metric = settings.eval.metric
        self.awaited = {f"info/{key}" for key in settings.log.reductions} | {self.metric}

    def notice(self, episodes: Sequence[Episode], logged: Collection[str], info_names: Callable[[], list[str]]) -> None:
        """Warn about the measures that are not among `logged`, the tags that these episodes gave."""
        if not episodes or not self.awaited:
            return
        names = {tag.partition("/")[2] for tag in logged if "/" in tag}
        if not gives_success(episodes):
            names -= set(SUCCESS_MEASURES)
        for name in sorted(self.awaited - names):
            offered = f"The env's info has: {', '.join(info_names()) or 'nothing'}."
            if name in SUCCESS_MEASURES:
                log.warning("no episode has given %s yet, so %s is 0. %s", " or ".join(SUCCESS_KEYS), name, offered)
            elif name.startswith("info/"):
                log.warning("no episode has given info[%r] yet, which log.info names. %s", name[5:], offered)
            else:
                choices = ", ".join(sorted(names))
                log.warning("eval.metric=%s is not logged, so nothing is scored. Choose from: %s.", name, choices)
        self.awaited = set()
