"""Compares the mean scores of two sets of episodes, in units of their noise."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

FEWEST_EPISODES = 5  # with fewer, the standard deviation is unreliable
ROUNDING = 1e-6  # two means within this relative distance count as equal


class Sample(NamedTuple):
    mean: float
    std: float
    size: float

    @classmethod
    def of(cls, scores: Sequence[float]) -> "Sample":
        if not scores:
            return cls(math.nan, math.nan, 0)
        return cls(float(np.mean(scores)), float(np.std(scores, ddof=len(scores) > 1)), len(scores))

    @classmethod
    def pooled(cls, samples: Iterable["Sample"]) -> "Sample":
        """Return the sample of all their episodes together."""
        parts = list(samples)
        if not (size := sum(part.size for part in parts)):
            return cls.of([])
        mean = sum(part.mean * part.size for part in parts) / size
        squares = sum((part.size - 1) * part.std**2 + part.size * (part.mean - mean) ** 2 for part in parts)
        return cls(mean, math.sqrt(squares / max(size - 1, 1)), size)

    @property
    def is_large_enough(self) -> bool:
        return self.size >= FEWEST_EPISODES

    def lead_over(self, other: "Sample") -> float:
        """Return Welch's t: how many standard errors this mean lies above the other. It is 0 if either is empty."""
        if not (self.size and other.size) or math.isclose(self.mean, other.mean, rel_tol=ROUNDING):
            return 0.0
        difference = self.mean - other.mean
        error = math.sqrt(self.std**2 / self.size + other.std**2 / other.size)
        return difference / error if error else math.copysign(math.inf, difference)
