"""How random play's returns classify an env."""

import numpy as np
import pytest

from rltrain.envs.payoffs import classify


@pytest.mark.parametrize(
    ("returns", "payoffs"),
    [
        ([[1, -1], [-1, 1], [0, 0]], "zero-sum"),
        ([[1, 0], [0, 1], [0.5, 0.5]], "zero-sum"),
        ([[1, -1], [1, -1], [1, -1]], "zero-sum"),
        ([[2, 2], [3, 3], [0, 0]], "cooperative"),
        ([[3, 3], [0, 5], [1, 1]], "general-sum"),
        ([[2, 4], [2, 4], [2, 4]], "unknown"),
    ],
)
def test_returns_are_classified(returns, payoffs):
    assert classify(np.array(returns, float)) == payoffs
