"""Distributions, against values worked out on paper and slow, obvious references."""

import math

import pytest
import torch
from torch import distributions as reference
from torch import tensor
from torch.testing import assert_close

from rltrain.maths.distributions import Categorical, Gaussian, TanhGaussian


def test_gaussian_sums_over_action_dimensions():
    mean, log_std, other, action = torch.randn(4, 5, 3)
    ours, theirs = Gaussian(mean, log_std), reference.Normal(mean, log_std.exp())
    assert_close(ours.log_prob(action), theirs.log_prob(action).sum(-1))
    assert_close(ours.entropy(), theirs.entropy().sum(-1))
    kl = reference.kl_divergence(theirs, reference.Normal(other, action.exp())).sum(-1)
    assert_close(ours.kl(Gaussian(other, action)), kl, rtol=1e-4, atol=1e-4)


def test_tanh_gaussian_has_the_jacobian_and_stays_finite():
    mean, log_std = tensor([[0.3, -0.5]]), tensor([[-0.5, -0.2]])
    squashed = reference.TransformedDistribution(reference.Normal(mean, log_std.exp()), reference.TanhTransform())
    ours, draw = TanhGaussian(mean, log_std), tensor([[0.7, -1.1]])
    assert_close(ours.log_prob(draw), squashed.log_prob(draw.tanh()).sum(-1))
    assert ours.log_prob(tensor([[50.0, -50.0]])).isfinite()
    estimate = -ours.log_prob(ours.sample(torch.randn(200_000, 2))).mean()
    assert ours.entropy().item() == pytest.approx(estimate.item(), abs=0.01)


def test_a_masked_action_has_no_probability_entropy_or_gradient():
    logits = tensor([[[0.0, 100.0, 0.0]]], requires_grad=True)
    policy = Categorical.from_logits(logits, tensor([[[True, False, True]]]))
    assert policy.entropy().item() == pytest.approx(math.log(2))
    assert torch.autograd.grad(policy.log_prob(tensor([[0]])).sum(), logits)[0].flatten().tolist() == [0.5, 0, -0.5]
