"""The PID controller of a Lagrange multiplier."""

import pytest

from rltrain.maths.pid import Gains, PIDController

GAINS = Gains(proportional=0.1, integral=0.01, derivative=0.01, smoothing=0.05)


def test_the_first_update_has_the_values_worked_by_hand():
    controller = PIDController()
    # I = 0.001 + 0.01·10, P = 0.05·10 and D = 0.05·35.
    assert controller.update(35, 25, 1, GAINS) == pytest.approx(0.1 * 0.5 + 0.101 + 0.01 * 1.75)
    assert [controller.integral, controller.error, controller.costs[-1]] == pytest.approx([0.101, 0.5, 1.75])


def test_the_unit_removes_the_scale_of_costs():
    small, large = PIDController(), PIDController()
    for cost in (35, 60, 10, 28):
        assert large.update(1e6 * cost, 25e6, 1e6, GAINS) == pytest.approx(small.update(cost, 25, 1, GAINS), rel=1e-5)


def test_the_derivative_sees_only_a_rise_over_ten_updates():
    controller = PIDController()
    only_derivative = Gains(0, 0, 1, 1)
    outputs = [controller.update(cost, 0, 1, only_derivative) - 0.001 for cost in [5] * 11 + [2]]
    assert outputs == pytest.approx([5] * 10 + [0, 0], abs=1e-6)


def test_the_integral_winds_up_in_neither_direction():
    controller = PIDController(ceiling=2)
    only_integral = Gains(0, 1, 0, 1)
    costs = [-100, 1, 100, -1]
    assert [controller.update(cost, 0, 1, only_integral) for cost in costs] == [0, 1, 2, 1]
