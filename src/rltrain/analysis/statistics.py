"""Statistics over runs or episodes, which lie along the first axis.

The intervals are Student's and its relatives, since a bootstrap of a few values cannot reach beyond their range.
SciPy is imported only when it is needed, because that takes a while.
"""

import warnings

import numpy as np

CONFIDENCE = 0.95
_QUARTER = 0.25


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Return the mean without the lowest and highest quarters, rounded down to whole runs (Agarwal et al. 2021)."""
    from scipy.stats import trim_mean

    return trim_mean(values, _QUARTER)


def standard_deviation(values: np.ndarray) -> float:
    return float(values.std(ddof=1)) if len(values) > 1 else np.nan


def mean_interval(values: np.ndarray) -> np.ndarray:
    """Return Student's 95% interval [low, high] for the mean, or NaNs for one value."""
    from scipy.special import stdtrit

    count = len(values)
    if count < 2:
        return np.full((2, *values.shape[1:]), np.nan)
    margin = stdtrit(count - 1, (1 + CONFIDENCE) / 2) * values.std(axis=0, ddof=1) / np.sqrt(count)
    return np.stack([values.mean(axis=0) - margin, values.mean(axis=0) + margin])


def interquartile_mean_interval(values: np.ndarray) -> np.ndarray:
    """Return Yuen's 95% interval for the interquartile mean, or NaNs for one value."""
    # SciPy has it only for a difference, so this takes the difference from a sample that is always 0.
    return difference_interval(values, np.zeros_like(values), trim=_QUARTER)


def difference_interval(values: np.ndarray, others: np.ndarray, trim: float = 0.0) -> np.ndarray:
    """Return Welch's 95% interval for the mean of `values` minus that of `others`, or NaNs if either has one value."""
    from scipy.stats import ttest_ind

    if min(len(values), len(others)) < 2:
        return np.full((2, *values.shape[1:]), np.nan)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # SciPy warns if all values are equal
        return np.array(ttest_ind(values, others, equal_var=False, trim=trim).confidence_interval(CONFIDENCE))


def estimates(values: np.ndarray) -> dict[str, float]:
    """Return the mean and the interquartile mean with their intervals, and the standard deviation."""
    names = "mean", "mean_low", "mean_high", "iqm", "iqm_low", "iqm_high", "std"
    mean = values.mean(), *mean_interval(values)
    # With fewer than four values none is dropped, and a sweep's table is spared the import of scipy.stats.
    iqm = mean if len(values) < 4 else (interquartile_mean(values), *interquartile_mean_interval(values))
    return dict(zip(names, map(float, (*mean, *iqm, standard_deviation(values)))))
