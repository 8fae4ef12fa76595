"""Every interval that a report prints contains the truth about as often as it says."""

import numpy as np
import pytest

from rltrain.analysis.statistics import difference_interval, estimates, interquartile_mean_interval, mean_interval

TRIALS = 20_000
# Each has the mean and the interquartile mean 0.
SHAPES = {
    "normal": lambda generator, size: generator.normal(size=size),
    "flat": lambda generator, size: generator.uniform(-1, 1, size),
    "outliers": lambda generator, size: generator.standard_t(3, size),
}


def coverage(interval, truth=0.0):
    low, high = interval
    return np.mean((low <= truth) & (truth <= high))


@pytest.mark.parametrize("seeds", [3, 5, 10])
@pytest.mark.parametrize("shape", SHAPES)
def test_coverage(shape, seeds):
    generator = np.random.default_rng(0)
    scores, others, many = (SHAPES[shape](generator, (count, TRIALS)) for count in (seeds, seeds, 10))
    found = {
        "the mean, a curve's band, and the difference from a baseline": coverage(mean_interval(scores + 7), 7),
        "the IQM": coverage(interquartile_mean_interval(scores + 7), 7),
        "a difference": coverage(difference_interval(scores + 7, others), 7),
        "a difference from a noisier group": coverage(difference_interval(scores, 3 * others + 7), -7),
        "a difference from a steadier and larger group": coverage(difference_interval(3 * scores, many)),
    }
    lowest = 0.925 if shape == "normal" else 0.90
    assert {name: share for name, share in found.items() if not lowest < share < 0.98} == {}


@pytest.mark.parametrize(("seeds", "lowest"), [(3, 0.87), (5, 0.87), (10, 0.89)])
def test_coverage_of_the_mean_where_a_few_seeds_are_far_worse(seeds, lowest):
    scores = -np.random.default_rng(0).exponential(size=(seeds, TRIALS))
    assert coverage(mean_interval(scores), -1) > lowest


def test_intervals_equal_those_worked_out_from_a_table_of_students_t():
    found = estimates(np.array([1.0, 2, 4, 6, 17]))
    assert (found["mean_low"], found["mean_high"]) == pytest.approx(6 + 2.7764 * np.array([-1, 1]) * 8.3**0.5, 1e-3)
    # Winsorised, the values are 2 2 4 6 6. Their squares about the mean add up to 16, and three are kept.
    assert (found["iqm_low"], found["iqm_high"]) == pytest.approx(
        4 + 4.3027 * np.array([-1, 1]) * (16 / 6) ** 0.5, 1e-3
    )
    margin = 2.7764 * (2 / 3) ** 0.5  # equal variances of 1 give four degrees of freedom
    found = difference_interval(np.array([4.0, 5, 6]), np.array([1.0, 2, 3]))
    assert found == pytest.approx([3 - margin, 3 + margin], 1e-3)


@pytest.mark.filterwarnings("error")
def test_one_seed_has_no_interval_and_equal_seeds_have_no_width():
    assert [name for name, value in estimates(np.array([3.0])).items() if not np.isnan(value)] == ["mean", "iqm"]
    assert np.isnan(difference_interval(np.array([3.0]), np.array([1.0, 2]))).all()
    assert difference_interval(np.full(3, 5.0), np.full(2, 3.0)).tolist() == [2, 2]
