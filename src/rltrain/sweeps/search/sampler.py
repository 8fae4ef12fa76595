"""Chooses a search's next setting with Optuna's TPE sampler, which by itself repeats settings and ignores failures."""

from collections.abc import Iterator
from typing import Any

from rltrain.sweeps.search.space import Point, Space
from rltrain.system.imports import import_extra

PROPOSALS = 24  # this many are taken from TPE, and then as many at random, to find an acceptable one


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
