"""Distributions, against values worked out on paper and slow, obvious references."""

import math

import pytest
import torch
from torch import distributions as reference, tensor
from torch.testing import assert_close

from rltrain.maths.distributions import Categorical, Gaussian, Joint, TanhGaussian, gaussians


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


def test_categorical_sums_over_its_choices_and_draws_by_the_gumbel_trick():
    logits, others = torch.randn(2, 5, 2, 3)
    ours, theirs = Categorical.from_logits(logits, None), reference.Categorical(logits=logits)
    action = theirs.sample()
    assert_close(ours.log_prob(action), theirs.log_prob(action).sum(-1))
    assert_close(ours.entropy(), theirs.entropy().sum(-1))
    kl = reference.kl_divergence(theirs, reference.Categorical(logits=others)).sum(-1)
    assert_close(ours.kl(Categorical.from_logits(others, None)), kl)
    choice = Categorical(tensor([[0.7, 0.2, 0.1]]).log())
    assert [choice.sample(noise).item() for noise in (None, tensor([0.0, 1, 1]), tensor([0.0, 1, 2]))] == [0, 0, 2]


def test_a_dimension_that_only_pads_is_zero_and_counts_for_nothing():
    padded = Gaussian(tensor([1.0, 5]), tensor([2.0, 3]).log(), used=tensor([True, False]))
    assert padded.sample(tensor([1.5, 1.5])).tolist() == pytest.approx([4, 0])
    assert padded.entropy().item() == pytest.approx(0.5 * math.log(2 * math.pi * math.e * 4))


def test_a_joint_distribution_adds_up_its_parts():
    """Two choices and then three dimensions, side by side in one row."""
    choices = Categorical(tensor([[[0.8, 0.2], [0.5, 0.5]]]).log())
    motors = Gaussian(torch.zeros(1, 3), torch.zeros(1, 3))
    joint = Joint((choices, motors))
    log_density = -0.5 * (1 + 4 + 0) - 1.5 * math.log(2 * math.pi)
    assert joint.log_prob(tensor([[1.0, 0, 1, -2, 0]])).tolist() == pytest.approx([math.log(0.2 * 0.5) + log_density])
    entropy = -0.8 * math.log(0.8) - 0.2 * math.log(0.2) + math.log(2) + 1.5 * math.log(2 * math.pi * math.e)
    assert joint.entropy().tolist() == pytest.approx([entropy])
    other = Joint((Categorical(torch.full((1, 2, 2), 0.5).log()), motors._replace(mean=tensor([[2.0, 0, 0]]))))
    assert joint.kl(other).tolist() == pytest.approx([0.8 * math.log(1.6) + 0.2 * math.log(0.4) + 2])
    assert gaussians(joint) == gaussians(motors) == [motors] and gaussians(choices) == []
