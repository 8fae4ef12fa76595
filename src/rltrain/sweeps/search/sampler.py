"""Turns Hydra's sweeps into a space, and chooses its next setting. TPE alone repeats settings and ignores failures."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep

from rltrain.sweeps.sweep import values_of
from rltrain.system.imports import import_extra

SIGNIFICANT_DIGITS = 4

Point = dict[str, Any]  # Optuna's parameters, by key
PROPOSALS = 24  # this many are taken from TPE, and then as many at random, to find an acceptable one


def ordered_values(override: Override) -> list[str]:
    """Return the choices as they were written. A search picks its own order, and a rerun must see the same list."""
    override.value().shuffle = False  # type: ignore[union-attr]
    return values_of(override)


class Space:
    def __init__(self, sweeps: dict[str, Override]) -> None:
        kinds = import_extra("optuna", "search").distributions
        self.distributions: dict[str, Any] = {}
        self.ranges: dict[str, list[str]] = {}  # they are ordered, unlike choices, so their parameter is an index
        for key, override in sweeps.items():
            value = override.value()
            if isinstance(value, IntervalSweep):
                kind = kinds.IntDistribution if isinstance(value.start, int) else kinds.FloatDistribution
                self.distributions[key] = kind(value.start, value.end, log="log" in value.tags)
            elif isinstance(value, RangeSweep):
                self.ranges[key] = ordered_values(override)
                self.distributions[key] = kinds.IntDistribution(0, len(self.ranges[key]) - 1)
            else:
                self.distributions[key] = kinds.CategoricalDistribution(ordered_values(override))

    def spell(self, point: Point) -> dict[str, str]:
        return {key: self._spell(key, point[key]) for key in self.distributions}

    def _spell(self, key: str, value: Any) -> str:
        if key in self.ranges:
            return self.ranges[key][value]
        if not isinstance(value, float):
            return str(value)
        # A narrow interval, such as 0.999 to 0.9999, needs more digits to tell its values apart.
        low, high = self.distributions[key].low, self.distributions[key].high
        shared_digits = max(0, int(math.log10(max(abs(low), abs(high)) / (high - low))))
        text = f"{value:.{SIGNIFICANT_DIGITS + shared_digits}g}"
        return text if low <= float(text) <= high else repr(value)

    def distance(self, first: Point, second: Point) -> float:
        """Return the Euclidean distance, with each interval scaled to a length of 1, and different choices 1 apart."""
        gaps = []
        for key, distribution in self.distributions.items():
            if hasattr(distribution, "choices") or distribution.single():
                gaps.append(float(first[key] != second[key]))
            else:
                scale = math.log if distribution.log else float
                length = scale(distribution.high) - scale(distribution.low)
                gaps.append((scale(first[key]) - scale(second[key])) / length)
        return math.hypot(*gaps)

    def points(self, limit: int) -> Iterator[Point]:
        """Yield a finite space's points, with at most `limit` values of each key. A continuous space yields none."""
        axes: list[Any] = []
        for distribution in self.distributions.values():
            if hasattr(distribution, "choices"):
                axes.append(distribution.choices)
            elif isinstance(distribution.low, int):
                axes.append(range(distribution.low, distribution.high + 1)[:limit])
            else:
                return
        for values in itertools.product(*axes):
            yield dict(zip(self.distributions, values))


def next_point(space: Space, trials: list[Any], goal: str, seed: int, random_trials: int) -> Point | None:
    """Return a setting that none of `trials` has, or None if none is left. The same arguments give the same one.

    TPE takes over once `random_trials` trials have ended. A proposal whose nearest trial failed is replaced by the
    closest proposal whose nearest trial worked. Until a trial has worked, the farthest from all failures is taken.
    """
    trials = [trial for trial in trials if trial.params.keys() == space.distributions.keys()]
    tried = {tuple(space.spell(trial.params).values()) for trial in trials}
    failed = [trial.params for trial in trials if trial.state.name == "FAIL"]
    worked = [trial.params for trial in trials if trial.state.name in ("COMPLETE", "PRUNED")]

    def is_new(point: Point) -> bool:
        return tuple(space.spell(point).values()) not in tried

    def nearest(point: Point, others: list[Point]) -> float:
        return min(space.distance(point, other) for other in others)

    def is_promising(point: Point) -> bool:
        return not failed or (bool(worked) and nearest(point, worked) <= nearest(point, failed))

    proposals = filter(is_new, _proposals(space, trials, goal, seed, random_trials))
    if (first := next(proposals, None)) is None:
        return next(filter(is_new, space.points(len(tried) + 1)), None)
    if is_promising(first):
        return first
    if not worked:
        return max([first, *proposals], key=lambda point: nearest(point, failed))
    return min(filter(is_promising, proposals), key=lambda point: space.distance(point, first), default=first)


def _proposals(space: Space, trials: list[Any], goal: str, seed: int, random_trials: int) -> Iterator[Point]:
    """Yield proposals from a copy of the study, so that rejected ones leave no trace in the real study."""
    optuna = import_extra("optuna", "search")
    states = optuna.trial.TrialState
    study = optuna.create_study(direction=f"{goal}imize")
    for trial in trials:
        # TPE ranks a trial that was pruned before it had any score below all others.
        has_failed = trial.state == states.FAIL
        study.add_trial(
            optuna.trial.create_trial(
                state=states.PRUNED if has_failed else trial.state,
                value=trial.value,
                params=trial.params,
                distributions=space.distributions,
                intermediate_values={} if has_failed else trial.intermediate_values,
            )
        )
    tpe = optuna.samplers.TPESampler(seed=seed, n_startup_trials=random_trials)
    for study.sampler in (tpe, optuna.samplers.RandomSampler(seed)):
        for _ in range(PROPOSALS):
            proposal = study.ask(space.distributions)
            study.tell(proposal, state=states.FAIL)  # which TPE ignores
            yield proposal.params
