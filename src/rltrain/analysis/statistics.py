"""Statistics over runs or episodes, which lie along the first axis."""

from collections.abc import Callable

import numpy as np

RESAMPLES = 2000
CONFIDENCE = 0.95

Statistic = Callable[[np.ndarray], np.ndarray]


def mean(values: np.ndarray) -> np.ndarray:
    return values.mean(axis=0)


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Return the mean without the lowest and highest quarters, rounded down to whole runs (Agarwal et al. 2021)."""
    cut = len(values) // 4
    return np.sort(values, axis=0)[cut : len(values) - cut].mean(axis=0)


def bootstrap_interval(values: np.ndarray, statistic: Statistic = mean) -> np.ndarray:
    """Return the 95% percentile bootstrap interval [low, high], or NaNs for one value. The seed is fixed."""
    if len(values) < 2:
        return np.full((2, *values.shape[1:]), np.nan)
    generator = np.random.default_rng(0)
    estimates = []
    batch_size = max(1, 2_000_000 // values.size)
    for start in range(0, RESAMPLES, batch_size):
        indices = generator.integers(len(values), size=(len(values), min(batch_size, RESAMPLES - start)))
        estimates.append(statistic(values[indices]))
    return np.quantile(np.concatenate(estimates), [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2], axis=0)


def standard_deviation(values: np.ndarray) -> float:
    return float(values.std(ddof=1)) if len(values) > 1 else np.nan


def mean_interval(values: np.ndarray) -> np.ndarray:
    """Return Student's 95% interval [low, high] for the mean, or NaNs for one value."""
    from scipy.special import stdtrit

    count = len(values)
    if count < 2:
        return np.full((2, *values.shape[1:]), np.nan)
    margin = stdtrit(count - 1, (1 + CONFIDENCE) / 2) * values.std(axis=0, ddof=1) / np.sqrt(count)
    return np.stack([mean(values) - margin, mean(values) + margin])
