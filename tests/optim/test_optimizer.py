"""The optimiser, against torch's own."""

import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close

from rltrain.maths.trees import copy_into
from rltrain.optim.optimizer import Optimizer, SeparateClip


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
    assert_close(optimizer.moments["mean"], tensor([[0.1], [0.05]]))


@pytest.mark.parametrize(("max_grad_norm", "rest"), [(1.0, [0.6, 0.8]), (None, [3, 4])])
def test_some_parameters_may_be_clipped_apart_in_each_copy(max_grad_norm, rest):
    actor, critic = nn.Parameter(torch.zeros(2, 2)), nn.Parameter(torch.zeros(2, 1))
    clips = {"max_grad_norm": max_grad_norm, "separate_clip": SeparateClip([critic], 2.0)}
    optimizer = Optimizer([actor, critic], tensor(1.0), copies=2, **clips)
    optimizer.step(tensor([[3, 4, 1.5], [0.3, 0.4, -100]]))
    assert_close(10 * optimizer.moments["mean"], tensor([[*rest, 1.5], [0.3, 0.4, -2]]))


def test_state_by_name_carries_over_to_parameters_in_another_order():
    def build(order):
        parameters = {"weight": nn.Parameter(torch.zeros(2, 3)), "bias": nn.Parameter(torch.zeros(2, 1))}
        optimizer = Optimizer([parameters[name] for name in order], tensor(0.1), copies=2)
        state = optimizer.state_by_name({parameter: name for name, parameter in parameters.items()})
        return parameters, state, lambda by_name: optimizer.step(optimizer.flatten([by_name[name] for name in order]))

    gradients = [{"weight": torch.randn(2, 3), "bias": torch.randn(2, 1)} for _ in range(2)]
    (first, state, step), (second, other_state, other_step) = build(["weight", "bias"]), build(["bias", "weight"])
    step(gradients[0])
    assert_close(state["mean"], {name: 0.1 * gradient for name, gradient in gradients[0].items()})
    copy_into((second, other_state), (first, state))
    step(gradients[1]), other_step(gradients[1])
    assert_close(second, first)
