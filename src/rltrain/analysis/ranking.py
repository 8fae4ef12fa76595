"""How failed seeds count against their group, in reports and in sweeps.

The mean of the surviving seeds favours a method whose bad seeds crash. So a failed seed stays in the mean, with the
worst score in the comparison. It might have ended even worse, so groups are ranked by their failure rate first.
"""

from collections.abc import Sequence


def score_of_failure(finished: Sequence[float], last_score: float | None, goal: str) -> float | None:
    """Return the worst of the scores of all finished runs in a comparison, and of the failed run's own last score."""
    scores = [*finished] if last_score is None else [*finished, last_score]
    return (min if goal == "max" else max)(scores, default=None)


def rank_key(
    finished: int, failed: int, mean: float | None, goal: str, violation: float = 0.0
) -> tuple[bool, float, float, float]:
    """Return a key that sorts the best group first, given its numbers of finished and failed seeds.

    A group that breaks its constraints, by a mean `violation` above 0, follows all that keep them.
    """
    failure_rate = failed / max(1, finished + failed)
    return not finished, violation, failure_rate, (mean or 0.0) * (-1 if goal == "max" else 1)
