"""The numerical parts, against values worked out on paper and against slow, obvious references."""

import math

import numpy as np
import pytest
import torch
from torch import distributions as reference
from torch import nn, tensor
from torch.testing import assert_close

from rltrain.engine.optimizer import Optimizer
from rltrain.engine.ranks import Ranks
from rltrain.maths.distributions import Categorical, Gaussian, TanhGaussian
from rltrain.maths.normalizers import Moments
from rltrain.maths.returns import generalized_advantage, project_onto_atoms
from rltrain.maths.schedules import adapt_rate, scheduled_value
from rltrain.networks.layers import Conv, Linear, NoisyLinear
from rltrain.networks.recurrent import RecurrentCore
from rltrain.networks.settings import MemorySettings


def test_advantages_do_not_cross_episodes_or_envs():
    done = tensor([[0, 0], [1, 0], [0, 0], [1, 0]]).bool()
    zeros = torch.zeros(4, 2)
    advantage = generalized_advantage(torch.ones(4, 2), zeros, zeros, done, done, 1.0, 1.0)
    assert advantage.T.tolist() == [[2, 1, 2, 1], [4, 3, 2, 1]]


@pytest.mark.parametrize("steps", [1, 2, 5, 16, 37])
def test_gae_equals_its_recursion(steps):
    reward, value, next_value = torch.randn(3, steps, 4)
    terminated, truncated = torch.rand(2, steps, 4) < 0.15
    expected = torch.zeros(steps + 1, 4)
    for t in reversed(range(steps)):
        for env in range(4):
            delta = reward[t, env] + (0 if terminated[t, env] else 0.9 * next_value[t, env]) - value[t, env]
            ended = terminated[t, env] or truncated[t, env]
            expected[t, env] = delta + (0 if ended else 0.9 * 0.8 * expected[t + 1, env])
    found = generalized_advantage(reward, value, next_value, terminated, terminated | truncated, 0.9, 0.8)
    assert_close(found, expected[:-1])


def test_projection_keeps_mass_that_lands_on_an_atom():
    atoms = tensor([0.0, 1.0, 2.0])
    projected = project_onto_atoms(tensor([[0.2, 0.3, 0.5]]), tensor([[1.0, 1.25, 7.0]]), atoms)
    assert_close(projected, tensor([[0.0, 0.2 + 0.3 * 0.75, 0.3 * 0.25 + 0.5]]))


def test_projection_equals_the_papers_loop():
    atoms, probabilities = torch.linspace(-5, 5, 11), torch.rand(30, 11).softmax(-1)
    positions = torch.randint(-3, 4, (30, 1)) + tensor([0.0, 0.9, 1.0]).repeat(10)[:, None] * atoms
    expected = torch.zeros(30, 11)
    for row, column in np.ndindex(30, 11):
        place = min(max(positions[row, column].item(), -5), 5) + 5
        share = place - math.floor(place)
        expected[row, math.floor(place)] += (1 - share) * probabilities[row, column]
        expected[row, math.ceil(place)] += share * probabilities[row, column]
    assert_close(project_onto_atoms(probabilities, positions, atoms), expected)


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


@pytest.mark.parametrize(
    ("curve", "final", "expected"),
    [
        ("constant", None, [8, 8, 8]),
        ("linear", None, [8, 6, 0]),
        ("cosine", 2, [8, 5 + 3 * math.sqrt(0.5), 2]),
        ("exponential", 0.5, [8, 4, 0.5]),
    ],
)
def test_schedules(curve, final, expected):
    assert [scheduled_value(curve, 8, final, progress) for progress in (0, 0.25, 1.5)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("before", "kl", "after"),
    [(3e-4, 0.021, 2e-4), (3e-4, 0.004, 4.5e-4), (3e-4, 0.01, 3e-4), (1.2e-5, 1, 1e-5), (9e-3, 0, 1e-2)],
)
def test_kl_adaptive_rate(before, kl, after):
    lr = tensor(before)
    adapt_rate(lr, tensor(kl), 0.01)
    assert lr.item() == pytest.approx(after)


@pytest.mark.parametrize(("kind", "torchs"), [("adam", torch.optim.Adam), ("rmsprop", torch.optim.RMSprop)])
def test_optimizer_equals_torchs(kind, torchs):
    ours, theirs = nn.Linear(3, 2), nn.Linear(3, 2)
    theirs.load_state_dict(ours.state_dict())
    flat, plain = (
        Optimizer(ours.parameters(), tensor(0.01), kind, 1e-5, 0.5),
        torchs(theirs.parameters(), 0.01, eps=1e-5),
    )
    for x in torch.randn(20, 4, 3):
        flat.step(flat.flatten(torch.autograd.grad((ours(x) ** 2).mean(), flat.parameters)))
        plain.zero_grad()
        (theirs(x) ** 2).mean().backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        plain.step()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_each_copy_has_its_own_gradient_clip():
    optimizer = Optimizer([nn.Parameter(torch.zeros(2, 1))], tensor(1.0), max_grad_norm=1.0, copies=2)
    optimizer.step(tensor([[100.0], [0.5]]))
    assert_close(optimizer.state["mean"], tensor([[0.1], [0.05]]))


def test_running_moments_equal_those_of_all_the_data():
    moments, data = Moments(3), torch.randn(100, 3) * 5 + 2
    for part in data.split([1, 30, 69]):
        moments.update(part, None, Ranks())
    assert_close((moments.mean, moments.variance), (data.mean(0), data.var(0, correction=0)))


def test_copies_of_a_layer_are_separate_layers():
    layer, x = Linear(3, 2, copies=4), torch.randn(5, 6, 4, 3)
    assert_close(layer(x)[:, :, 2], x[:, :, 2] @ layer.weight[2].T + layer.bias[2])


def test_noisy_layer_is_factorised():
    layer, x = NoisyLinear(4, 2, sigma=0.5), torch.randn(3, 4)
    before, after = tensor([2.0, -3, 1, 0]), tensor([-1.0, 2])
    weight = layer.weight[0] + 0.25 * after[:, None] * before
    assert_close(layer(x, tensor([4.0, -9, 1, 0, -1, 4])), x @ weight.T + layer.bias[0] + 0.25 * after)


@pytest.mark.parametrize(("cell", "torchs"), [("gru", nn.GRU), ("lstm", nn.LSTM)])
def test_memory_equals_torchs(cell, torchs):
    ours = RecurrentCore(3, MemorySettings(cell=cell, size=4, action_embedding=0, sequence_length=1), 1)
    theirs, x = torchs(3, 4), torch.randn(6, 2, 3)
    for parameter, source in zip(ours.parameters(), ("weight_ih", "bias_ih", "weight_hh", "bias_hh")):
        parameter.data[0] = getattr(theirs, f"{source}_l0")
    assert_close(ours(x, torch.zeros(2, ours.state_size), None)[..., :4], theirs(x)[0])


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("dtype", "kernel", "stride"), [(torch.uint8, 8, 4), (torch.float32, 8, 4), (torch.float32, 4, 2)]
)
def test_a_strided_convolution_and_its_gradient_equal_torchs(dtype, kernel, stride, layout, copies):
    layer = Conv(3, 5, kernel, stride, copies, 1.0)
    images = torch.randint(256, (2, 3 * copies, 21, 18)).to(dtype, memory_format=layout)
    found = layer(images, scale=1 / 255)
    expected = torch.conv2d(images / 255, layer.weight.flatten(0, 1), layer.bias.flatten(), stride, groups=copies)
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(each.square().mean(), layer.weight) for each in (found, expected)]
    torch.testing.assert_close(*gradients)
