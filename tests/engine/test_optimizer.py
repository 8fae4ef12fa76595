"""The optimiser, against torch's own."""

import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close

from rltrain.engine.optimizer import Optimizer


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
