"""From features to actions."""

import math

import pytest
import torch
from harness import Parts
from torch.testing import assert_close

from rltrain.runtime.randomness import Random


def test_gsde_holds_each_envs_noise_and_has_the_variance_that_it_claims():
    algorithm = Parts("env=Pendulum preset=plain algo.gsde=true algo.gsde_every=3").algorithm
    head, random = algorithm.network.head, Random(0, torch.device("cpu"))
    noise = algorithm.noise(random, 7, 2)
    assert [noise[step].equal(noise[step + 1]) for step in range(6)] == [True, True, False] * 2
    assert not noise[0, 0].equal(noise[0, 1]) and (head.log_std == -2).all()
    features = torch.randn(1, 1, 64, requires_grad=True)
    variance = (features**2).sum() * math.exp(-4) + 1e-6
    assert_close((2 * head(features, {}).log_std).exp().sum(), variance)
    assert head.sample(features, {}, algorithm.noise(random, 1, 20_000)[0]).var().item() == pytest.approx(
        variance.item(), rel=0.05
    )
    assert torch.autograd.grad(head(features, {}).log_std.sum(), features, allow_unused=True) == (None,)
