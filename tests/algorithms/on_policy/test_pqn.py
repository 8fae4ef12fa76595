"""PQN."""

import pytest
import torch
from by_hand import gradient, linear, rollout_of, set_layer
from harness import Parts
from pytest import approx
from torch.testing import assert_close


def column(*values):
    return torch.tensor(values).view(-1, 1, 1)


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ({}, [8.5, 11]),
        ({"truncated": column(True, False)}, [5, 11]),
        ({"terminated": column(True, False)}, [1, 11]),
        ({"terminated": column(False, True)}, [3.5, 1]),
    ],
)
def test_the_lambda_return_bootstraps_from_each_steps_own_next_state(ending, expected):
    pqn = linear("pqn", gamma=1, q_lambda=0.5)
    set_layer(pqn.q.layers[0], [[-1.0], [1]])
    now, then = ({"observation": column(*each)[..., None]} for each in ((0.0, 4), (4.0, -10)))
    rollout = rollout_of(now, column(0, 0)[..., None], column(1.0, 1), then, **ending)
    assert pqn.returns(rollout).flatten().tolist() == expected


def test_a_masked_action_is_no_maximum_and_gamma_discounts_both_terms():
    pqn = linear("pqn", gamma=0.5, q_lambda=0.25)
    set_layer(pqn.q.layers[0], bias=[8.0, 99])
    observation = {"observation": torch.zeros(2, 1, 1, 1), "mask": torch.tensor([True, False]).expand(2, 1, 1, 1, 2)}
    returns = pqn.returns(rollout_of(observation, column(0, 0)[..., None], column(1.0, 2)))
    assert returns.flatten().tolist() == [1 + 0.5 * (0.75 * 8 + 0.25 * 6), 6]


def test_the_loss_is_half_the_squared_error_of_real_steps():
    pqn = linear("pqn")
    set_layer(pqn.q.layers[0], bias=[1.0, 5])
    target, weight = torch.tensor([[3.0], [1], [99]]), torch.tensor([[1.0], [1], [0]])
    loss, _ = pqn.loss(({"observation": torch.zeros(3, 1, 1)}, column(0, 1, 0), target, weight), torch.arange(3))
    assert loss.item() == approx((4 + 16) / 4) and gradient(loss, pqn.q.layers[0].bias) == [-1, 2]


def test_the_targets_are_fixed_once_for_all_epochs():
    pqn, seen = linear("pqn", epochs=3, batch_size=2, gamma=0.5, q_lambda=0), []

    def step(samples, indices):
        seen.append((samples[2].unique().item(), len(indices)))
        pqn.q.layers[0].bias.data += 10

    pqn.step = step
    zeros = torch.zeros(4, 1, 1, 1)
    pqn.update(rollout_of({"observation": zeros}, zeros.long(), torch.ones(4, 1, 1)))
    assert seen == [(1, 2)] * 6


@pytest.mark.parametrize(("line", "is_invariant"), [("", True), ("network.layer_norm=false", False)])
def test_every_layer_is_normalised_by_default_convolutions_too(line, is_invariant):
    parts = Parts(f"algo=pqn env=cue_envs:Flags env.num_envs=1 {line}")
    q, observation = parts.algorithm.q, {"observation": torch.randn(3, 1, 4, 10, 10)}
    before = q(observation)
    for layer in (q.encoder.cnns["image0"].layers[0], q.layers[0]):
        layer.weight.data *= 5
        layer.bias.data *= 5
    assert torch.allclose(q(observation), before, atol=1e-2) == is_invariant


@pytest.mark.parametrize("beta2", [0.999, 0.9])
def test_rectified_adam_equals_torchs(beta2):
    (ours,) = linear("pqn", lr=0.1, max_grad_norm=None, adam_betas=[0.9, beta2]).optimizers
    weights = ours.weights.clone().requires_grad_()
    theirs = torch.optim.RAdam([weights], 0.1, (0.9, beta2))
    for each in torch.randn(20, *weights.shape):
        weights.grad = each
        ours.step(each)
        theirs.step()
        assert_close(ours.weights, weights, atol=1e-4, rtol=1e-4)
