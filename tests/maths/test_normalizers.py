"""Normalizers, against values worked out on paper and slow, obvious references."""

import torch
from torch.testing import assert_close

from rltrain.engine.ranks import Ranks
from rltrain.maths.normalizers import Moments


def test_running_moments_equal_those_of_all_the_data():
    moments, data = Moments(3), torch.randn(100, 3) * 5 + 2
    for part in data.split([1, 30, 69]):
        moments.update(part, None, Ranks().sum)
    assert_close((moments.mean, moments.variance), (data.mean(0), data.var(0, correction=0)))
