"""The optimiser, against torch's own."""

import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close

from rltrain.maths.trees import copy_into
from rltrain.optim.optimizer import Optimizer, SeparateClip
from rltrain.optim.rules import Adam, RMSprop


def allocated(optimizer):
    optimizer.allocate()
    return optimizer


@pytest.mark.parametrize(("rule", "torchs"), [(Adam, torch.optim.Adam), (RMSprop, torch.optim.RMSprop)])
def test_optimizer_equals_torchs(rule, torchs):
    ours, theirs = nn.Linear(3, 2), nn.Linear(3, 2)
    theirs.load_state_dict(ours.state_dict())
    flat, plain = (
        allocated(rule(ours.parameters(), tensor(0.01), 0.5, eps=1e-5)),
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
    optimizer = allocated(Adam([nn.Parameter(torch.zeros(2, 1))], tensor(1.0), max_grad_norm=1.0, copies=2))
    optimizer.step(tensor([[100.0], [0.5]]))
    assert_close(optimizer.moments["mean"], tensor([[0.1], [0.05]]))


@pytest.mark.parametrize(("max_grad_norm", "rest"), [(1.0, [0.6, 0.8]), (None, [3, 4])])
def test_some_parameters_may_be_clipped_apart_in_each_copy(max_grad_norm, rest):
    actor, critic = nn.Parameter(torch.zeros(2, 2)), nn.Parameter(torch.zeros(2, 1))
    clips = {"max_grad_norm": max_grad_norm, "separate_clip": SeparateClip([critic], 2.0)}
    optimizer = allocated(Adam([actor, critic], tensor(1.0), copies=2, **clips))
    optimizer.step(tensor([[3, 4, 1.5], [0.3, 0.4, -100]]))
    assert_close(10 * optimizer.moments["mean"], tensor([[*rest, 1.5], [0.3, 0.4, -2]]))


def test_state_by_name_carries_over_to_parameters_in_another_order():
    def build(order):
        parameters = {"weight": nn.Parameter(torch.zeros(2, 3)), "bias": nn.Parameter(torch.zeros(2, 1))}
        optimizer = allocated(Adam([parameters[name] for name in order], tensor(0.1), copies=2))
        state = optimizer.state_by_name({parameter: name for name, parameter in parameters.items()})
        return parameters, state, lambda by_name: optimizer.step(optimizer.flatten([by_name[name] for name in order]))

    gradients = [{"weight": torch.randn(2, 3), "bias": torch.randn(2, 1)} for _ in range(2)]
    (first, state, step), (second, other_state, other_step) = build(["weight", "bias"]), build(["bias", "weight"])
    step(gradients[0])
    assert_close(state["mean"], {name: 0.1 * gradient for name, gradient in gradients[0].items()})
    copy_into((second, other_state), (first, state))
    step(gradients[1]), other_step(gradients[1])
    assert_close(second, first)


def test_a_rule_of_ones_own_is_clipped_and_followed_by_the_hooks():
    class Momentum(Optimizer):
        def initial_moments(self):
            return {"velocity": torch.zeros_like(self.weights)}

        def weight_change(self, gradient):
            return self.moments["velocity"].mul_(0.5).add_(gradient), self.lr

    weight = nn.Parameter(torch.zeros(2))
    optimizer = allocated(Momentum([weight], tensor(0.1), max_grad_norm=5.0))
    optimizer.after_step.append(lambda: optimizer.weights.clamp_(min=-0.9))
    for _ in range(2):
        optimizer.step(tensor([[30.0, 40.0]]))
    assert weight.tolist() == pytest.approx([-0.3 - 0.45, -0.9])
