"""Normalizers, against values worked out on paper and slow, obvious references."""

import torch
from torch.testing import assert_close

from rltrain.engine.ranks import Ranks
from rltrain.maths.normalizers import Moments, RewardNormalizer


def test_running_moments_equal_those_of_all_the_data():
    moments, data = Moments(3), torch.randn(100, 3) * 5 + 2
    for part in data.split([1, 30, 69]):
        moments.update(part, None, Ranks().sum)
    assert_close((moments.mean, moments.variance), (data.mean(0), data.var(0, correction=0)))


def test_moments_leave_out_absent_agents():
    moments = Moments(1)
    moments.update(torch.tensor([[[1.0], [99]], [[5], [3]]]), torch.tensor([[True, False], [True, True]]), Ranks().sum)
    assert_close(
        torch.cat([moments.mean, moments.variance, moments.inverse_std()]), torch.tensor([3, 8 / 3, 0.375**0.5])
    )
    moments.variance.zero_()
    assert moments.inverse_std() == 1e4


def test_the_running_return_crosses_rollouts_but_not_episodes():
    normalizer = RewardNormalizer(2, 1, gamma=0.5, clip=2.0)
    reward, done = torch.randn(12, 2, 1), torch.rand(12, 2, 1) < 0.3
    running, returns = 0, []
    for step in range(12):
        returns.append(running + reward[step])
        running = 0.5 * returns[-1] * ~done[step]
    for steps in (slice(4), slice(4, 5), slice(5, 12)):
        normalizer.update(reward[steps], done[steps], None, Ranks().sum)
    std = torch.stack(returns).std(correction=0)
    assert_close(normalizer(torch.tensor([0.5, 9, -9]) * std), torch.tensor([0.5, 2, -2]))


def test_a_batch_in_which_nobody_is_present_changes_nothing():
    moments = Moments(1)
    moments.update(torch.full((2, 1), 9.0), torch.tensor([False, False]), Ranks().sum)
    assert [moments.mean.item(), moments.variance.item(), moments.count.item()] == [0, 1, 0]
    moments.update(torch.tensor([[9.0], [4]]), torch.tensor([False, True]), Ranks().sum)
    assert [moments.mean.item(), moments.variance.item(), moments.count.item()] == [4, 0, 1]
