"""Fits Bradley-Terry ratings to the results of games. Unlike Elo's updates, the fit ignores the order of the games.

A player that is rated d higher is expected to score 1 / (1 + 10^(−d / 400)).
"""

import math
from collections.abc import Mapping

import numpy as np

POINTS_PER_LOGIT = 400 / math.log(10)
BOOTSTRAP_SAMPLES = 1000
NEWTON_STEPS = 200

# Each pair of players' indices maps to the first one's mean score on each deal.
Scores = Mapping[tuple[int, int], np.ndarray]


def scores_of(margins: np.ndarray, largest_margin: float) -> np.ndarray:
    """Return each deal's score, from the margins [deals, seats]: 1 for the largest win, ½ for a draw, 0 for its loss.

    Where wins differ in size, as in poker, a player is so rated by what it wins, and not by how often.
    """
    return 0.5 + 0.5 * margins.mean(axis=1) / (largest_margin or 1.0)


def fit_ratings(scores: Scores, known: Mapping[int, float]) -> np.ndarray:
    """Return every player's rating, given the `known` ones. A drawn deal is added to each pair, to keep them finite."""
    return _fit({pair: (np.array([deals.sum() + 0.5]), len(deals) + 1) for pair, deals in scores.items()}, known)[0]


def rating_samples(scores: Scores, known: Mapping[int, float]) -> np.ndarray:
    """Return ratings [samples, players] from a Bayesian bootstrap over the deals, which all pairs have in common.

    Each pair also has half a win and half a loss, as in Jeffreys' interval, so a clean sweep is not taken as certain.
    """
    generator = np.random.default_rng(0)
    weights = generator.exponential(size=(BOOTSTRAP_SAMPLES, max(map(len, scores.values()))))
    points = {}
    for pair, deals in scores.items():
        win, loss = generator.gamma(0.5, size=(2, BOOTSTRAP_SAMPLES))
        own = weights[:, : len(deals)]
        points[pair] = (own @ deals + win) / (own.sum(axis=1) + win + loss) * (len(deals) + 1), len(deals) + 1
    return _fit(points, known)


def _fit(results: Mapping[tuple[int, int], tuple[np.ndarray, int]], known: Mapping[int, float]) -> np.ndarray:
    """Maximise the likelihood by Newton's method. A pair's result is its first's points [samples], and its deals."""
    count = 1 + max(map(max, results))
    samples = len(next(iter(results.values()))[0])
    points = np.zeros((samples, count, count))
    deals = np.zeros((count, count))
    for (first, second), (won, played) in results.items():
        won = won.clip(1e-3, played - 1e-3)
        points[:, first, second] += won
        points[:, second, first] += played - won
        deals[[first, second], [second, first]] += played
    free = [player for player in range(count) if player not in known]
    logits = np.tile([known.get(player, 0.0) / POINTS_PER_LOGIT for player in range(count)], (samples, 1))
    for _ in range(NEWTON_STEPS):
        expected = 0.5 + 0.5 * np.tanh((logits[:, :, None] - logits[:, None, :]) / 2)
        gradient = (points - deals * expected).sum(axis=2)[:, free]
        variance = deals * np.maximum(expected * (1 - expected), 1e-9)
        curvature = (variance.sum(axis=2)[..., None] * np.eye(count) - variance)[:, free][:, :, free]
        step = np.linalg.solve(curvature, gradient[..., None])[..., 0]
        logits[:, free] += step / np.maximum(1, np.abs(step).max(axis=1, keepdims=True))
        if np.abs(step).max() < 1e-9:
            break
    return (logits * POINTS_PER_LOGIT).round(6) + 0.0  # an even score is rated 0, and not 5e-14 or −0
