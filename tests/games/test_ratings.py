import math

import numpy as np
import pytest

from rltrain.games.ratings import fit_ratings, rating_samples, scores_of


def expected_score(lead):
    return 1 / (1 + 10 ** (-lead / 400))


def test_a_rating_is_the_log_odds_with_one_drawn_deal_added():
    assert fit_ratings({(0, 1): np.array([1.0] * 7 + [0] * 2)}, {1: 0}) == pytest.approx([400 * math.log10(3), 0])
    assert fit_ratings({(0, 1): np.ones(100)}, {1: 50}) == pytest.approx([50 + 400 * math.log10(201), 50])


def test_one_fit_recovers_ratings_that_are_far_apart():
    true = [1500, 1400, 700, 0]
    pairs = [(first, second) for first in range(4) for second in range(first + 1, 4)]
    scores = {pair: np.full(10**6, expected_score(true[pair[0]] - true[pair[1]])) for pair in pairs}
    assert fit_ratings(scores, {3: 0}) == pytest.approx(true, abs=0.1)


def test_a_player_that_wins_often_but_loses_more_is_rated_lower():
    margins = np.array([[1, 1], [1, 1], [1, 1], [-10, -10]])
    assert fit_ratings({(0, 1): scores_of(margins, 10)}, {1: 0})[0] < 0


def test_the_intervals_cover_the_true_rating():
    generator = np.random.default_rng(0)
    true = np.array([450, 300, 0])
    covered = []
    for _ in range(100):
        scores = {
            (first, second): generator.binomial(2, expected_score(true[first] - true[second]), 50) / 2
            for first, second in ((0, 1), (0, 2), (1, 2))
        }
        low, high = np.percentile(rating_samples(scores, {2: 0}), [2.5, 97.5], axis=0)
        covered += [*((low < true) & (true < high))[:2]]
    assert 0.9 <= np.mean(covered) <= 0.99


def test_a_clean_sweep_is_not_certain():
    low, high = np.percentile(rating_samples({(0, 1): np.ones(10)}, {1: 0})[:, 0], [2.5, 97.5])
    assert low < 300 and high > 1000
