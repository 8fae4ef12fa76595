"""Normalizers, against values worked out on paper and slow, obvious references."""

import pytest
import torch
from torch.testing import assert_close

from rltrain.maths.normalizers import Moments, RewardNormalizer
from rltrain.runtime.ranks import Ranks


def test_running_moments_equal_those_of_all_the_data():
    moments, data = Moments(3, 10), torch.randn(100, 3) * 5 + 2
    for part in data.split([1, 30, 69]):
        moments.update(part, None, Ranks())
    assert_close((moments.mean, moments.variance), (data.mean(0), data.var(0, correction=0)))


def test_moments_leave_out_absent_agents():
    moments = Moments(1, 10)
    moments.update(torch.tensor([[[1.0], [99]], [[5], [3]]]), torch.tensor([[True, False], [True, True]]), Ranks())
    assert_close(
        torch.cat([moments.mean, moments.variance, moments.inverse_std()]), torch.tensor([3, 8 / 3, 0.375**0.5])
    )


def test_the_running_return_crosses_rollouts_but_not_episodes():
    normalizer = RewardNormalizer(2, 1, gamma=0.5, clip=10.0)
    reward, done = torch.randn(12, 2, 1), torch.rand(12, 2, 1) < 0.3
    running, returns = 0, []
    for step in range(12):
        returns.append(running + reward[step])
        running = 0.5 * returns[-1] * ~done[step]
    for steps in (slice(4), slice(4, 5), slice(5, 12)):
        normalizer.update(reward[steps], done[steps], None, Ranks())
    std = torch.stack(returns).std(correction=0)
    assert_close(normalizer(torch.tensor([0.5, 9, -9]) * std), torch.tensor([0.5, 9, -9]))


def test_a_batch_in_which_nobody_is_present_changes_nothing():
    moments = Moments(1, 10)
    moments.update(torch.full((2, 1), 9.0), torch.tensor([False, False]), Ranks())
    assert [moments.mean.item(), moments.variance.item(), moments.count.item()] == [0, 0, 0]
    moments.update(torch.tensor([[9.0], [4]]), torch.tensor([False, True]), Ranks())
    assert [moments.mean.item(), moments.variance.item(), moments.count.item()] == [4, 0, 1]


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
@pytest.mark.parametrize("alive", [None, torch.ones(1000, dtype=torch.bool)])
def test_any_unit_is_standardised_and_a_constant_has_no_weight(scale, alive):
    values = scale * torch.tensor([[1.0, 0.1, 0], [3.0, 0.1, 0]]).repeat(500, 1)
    moments = Moments(3, 10)
    for _ in range(3):
        moments.update(values, alive, Ranks())
    assert (moments.inverse_std() * scale).tolist() == [pytest.approx(1), 0, 0]


def test_rare_values_stay_apart_within_the_limit():
    values = torch.zeros(10_000, 1)
    values[:2, 0] = torch.tensor([1.0, 2])  # 45 and 89 standard deviations
    moments = Moments(1, 10)
    moments.update(values, None, Ranks())
    assert ((values[:2, 0] - moments.mean) * moments.inverse_std()).tolist() == pytest.approx([5, 10], abs=0.01)


def test_a_rare_large_reward_lowers_the_scale_and_is_not_clipped():
    normalizer = RewardNormalizer(1, 1, gamma=0.9, clip=10)
    reward = torch.zeros(10_000, 1, 1)
    reward[:2, 0, 0] = torch.tensor([1.0, 50])
    normalizer.update(reward, torch.ones_like(reward, dtype=torch.bool), None, Ranks())
    assert normalizer(torch.tensor([1.0, 50, 500])).tolist() == pytest.approx([0.2, 10, 100])


@pytest.mark.parametrize(("reward", "scale"), [(0.0, 1), (4000.0, 10 / 4000)])
def test_a_return_that_never_varies_gets_a_sane_scale(reward, scale):
    normalizer = RewardNormalizer(1, 1, gamma=0.9, clip=10)
    normalizer.update(torch.full((5, 1, 1), reward), torch.ones(5, 1, 1, dtype=torch.bool), None, Ranks())
    assert normalizer.scale().item() == pytest.approx(scale)


def test_an_input_that_varies_only_by_rounding_has_no_weight():
    angle = torch.linspace(0, 6, 1000)
    values = torch.stack([angle.cos() ** 2 + angle.sin() ** 2, 1e5 + angle], dim=1)
    moments = Moments(2, 10)
    moments.update(values, None, Ranks())
    assert values[:, 0].std() > 0 and moments.inverse_std().tolist() == [0, pytest.approx(12**0.5 / 6, rel=0.01)]


def test_a_steady_reward_keeps_the_scale_of_its_return():
    """Its return is 20 standard deviations from 0, but no reward is near the limit."""
    normalizer = RewardNormalizer(1, 1, gamma=0.9, clip=10)
    normalizer.update(torch.ones(1700, 1, 1), torch.zeros(1700, 1, 1, dtype=torch.bool), None, Ranks())
    returns = 10 * (1 - 0.9 ** torch.arange(1.0, 1701))
    assert normalizer.scale().item() == pytest.approx(1 / returns.std(correction=0).item(), rel=1e-3)
