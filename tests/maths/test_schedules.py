"""Schedules, against values worked out on paper and slow, obvious references."""

import math

import pytest
from torch import tensor

from rltrain.maths.schedules import adapt_rate, scheduled_value


@pytest.mark.parametrize(
    ("curve", "final", "expected"),
    [
        ("constant", None, [8, 8, 8]),
        ("linear", None, [8, 6, 0]),
        ("cosine", 2, [8, 5 + 3 * math.sqrt(0.5), 2]),
        ("exponential", None, [8, 8 / math.sqrt(10), 0.08]),
        ("exponential", 0.5, [8, 4, 0.5]),
    ],
)
def test_schedules(curve, final, expected):
    assert [scheduled_value(curve, 8, final, progress) for progress in (0, 0.25, 1.5)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("before", "kl", "after"),
    [
        (3e-4, 0.021, 2e-4),
        (3e-4, 0.004, 4.5e-4),
        (3e-4, 0.019, 3e-4),
        (3e-4, 0.006, 3e-4),
        (1.2e-5, 1, 1e-5),
        (9e-3, 0, 1e-2),
    ],
)
def test_kl_adaptive_rate(before, kl, after):
    lr = tensor(before)
    adapt_rate(lr, tensor(kl), 0.01)
    assert lr.item() == pytest.approx(after)
