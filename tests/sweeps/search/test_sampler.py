"""Which setting a search tries next."""

import statistics

import optuna
import pytest

from rltrain.config.overrides import parse
from rltrain.sweeps.search.sampler import Space, next_point

STATES = optuna.trial.TrialState
optuna.logging.set_verbosity(optuna.logging.ERROR)


def search(lines, objective, count, seed=0, state=STATES.COMPLETE):
    """Each trial's settings and its score, which is None where it failed."""
    space = Space({each.key_or_group: each for each in parse(lines)})
    trials = []
    while len(trials) < count and (point := next_point(space, trials, "max", 100 * seed + len(trials), 4)):
        value = objective(point)
        own = STATES.FAIL if value is None and state == STATES.COMPLETE else state
        trials.append(
            optuna.trial.create_trial(state=own, value=value, params=point, distributions=space.distributions)
        )
    return [(tuple(space.spell(trial.params).values()), trial.value) for trial in trials]


@pytest.mark.parametrize(("state", "score"), [(STATES.COMPLETE, 1.0), (STATES.COMPLETE, None), (STATES.RUNNING, None)])
def test_a_finite_space_is_tried_once_and_whole(state, score):
    trials = search(["a=x,y", "b=int(interval(1,2))", "c=range(0,30,10)"], lambda point: score, 50, state=state)
    expected = [(a, b, c) for a in "xy" for b in "12" for c in ("0", "10", "20")]
    assert sorted(values for values, _ in trials) == expected


def test_the_last_setting_is_found_though_chance_would_seldom_draw_it(monkeypatch):
    monkeypatch.setattr("rltrain.sweeps.search.sampler.PROPOSALS", 1)
    assert len(search(["a=tag(log,int(interval(1,15)))"], lambda point: -point["a"], 50)) == 15


def test_a_narrow_interval_gives_different_values_within_it():
    values = {float(each[0]) for each, _ in search(["gamma=interval(0.9999,0.99999)"], lambda point: 0.0, 6)}
    assert len(values) == 6 and min(values) >= 0.9999 and max(values) <= 0.99999


def test_a_search_leaves_the_region_that_fails_and_closes_in_on_its_edge():
    """Random draws would fail 70% of the time, and the score rises towards the failures."""
    searches = [
        [score for _, score in search(["x=interval(0,1)"], lambda p: p["x"] if p["x"] < 0.3 else None, 14, seed)]
        for seed in range(4)
    ]
    assert all(any(scores[:3]) for scores in searches)  # or the search would give up
    assert statistics.fmean(score is None for scores in searches for score in scores[-7:]) < 0.25
    assert statistics.fmean(max(filter(None, scores)) for scores in searches) > 0.25
