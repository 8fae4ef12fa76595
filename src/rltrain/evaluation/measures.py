"""Computes the metrics of a set of episodes, and warns about a requested metric that no episode gives."""

import logging
from collections.abc import Callable, Collection

import numpy as np

from rltrain.config.settings import RunSettings
from rltrain.envs.episode_info import SUCCESS_KEYS, SUCCESS_MEASURES
from rltrain.envs.vector import Episode
from rltrain.spaces.agents import Spaces

log = logging.getLogger("rltrain")


def gives_success(episodes: list[Episode]) -> bool:
    return any(name in episode.measures for episode in episodes for name in SUCCESS_MEASURES)


def measures_by_name(episodes: list[Episode], rates_success: bool = False) -> dict[str, list[float]]:
    """Return each measure's value in every episode, or NaN. A missing success is 0, since many envs omit failures."""
    names = {name: None for episode in episodes for name in episode.measures}
    if rates_success or gives_success(episodes):
        names |= dict.fromkeys(SUCCESS_MEASURES)
    return {
        name: [episode.measures.get(name, 0.0 if name in SUCCESS_MEASURES else np.nan) for episode in episodes]
        for name in names
    }


def episode_metrics(
    prefix: str, episodes: list[Episode], spaces: Spaces, rates_success: bool = False
) -> dict[str, float]:
    """Return the tags to log. `return` is the mean over agents. `rates_success` always adds a success rate."""
    if not episodes:
        return {}
    returns = np.array([episode.returns for episode in episodes])
    metrics = {
        "return": returns.mean(),
        "return_std": returns.mean(axis=1).std(ddof=len(episodes) > 1),
        "length": np.mean([episode.length for episode in episodes]),
        "count": len(episodes),
    }
    if spaces.layout != "single":
        metrics["team_return"] = np.mean([episode.team_return for episode in episodes])
        metrics |= {f"return/{agent}": mean for agent, mean in zip(spaces.agents, returns.mean(axis=0))}
    metrics |= {name: np.nanmean(values) for name, values in measures_by_name(episodes, rates_success).items()}
    return {f"{prefix}/{name}": float(value) for name, value in metrics.items()}


class MissingMeasures:
    """Warns once about each requested measure that the first episodes lack."""

    def __init__(self, settings: RunSettings) -> None:
        self.metric = settings.eval.metric
        self.awaited = {f"info/{key}" for key in settings.log.reductions} | {self.metric}

    def notice(self, episodes: list[Episode], logged: Collection[str], info_names: Callable[[], list[str]]) -> None:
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
