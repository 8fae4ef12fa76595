"""CrossQ."""

import math

import torch
from by_hand import HALF_LOG_2PI, LINE, batch_of, gradient, linear, seen, set_layer
from pytest import approx
from torch.testing import assert_close

from rltrain.networks.batch_renorm import BatchRenorm

ONE = 1 / math.sqrt(1.001)  # a deviation of 1, normalised


def crossq():
    algorithm = linear("crossq", LINE, critic_hidden=[], alpha=0.5, learn_alpha=False)
    set_layer(algorithm.critics.mlp.output, [[[1.0, 0]], [[3, 0]]])
    return algorithm


def test_both_states_cross_the_critics_as_one_batch_and_only_the_first_has_a_gradient():
    algorithm = crossq()
    batch = batch_of([0.0, 0], [2.0, 2], [0.5, 0.5], state=[0, 0], next_state=[2, 2])
    loss, _ = algorithm.critic_loss(batch, torch.zeros(2, 1))

    target = 2 + 0.5 * (min(ONE, 3 * ONE) + 0.5 * HALF_LOG_2PI)
    errors = [-ONE - target, -3 * ONE - target]
    assert loss.item() == approx(errors[0] ** 2 + errors[1] ** 2)
    assert gradient(loss, algorithm.critics.mlp.output.bias) == approx([2 * error for error in errors])
    (norm,) = algorithm.critics.mlp.norms
    assert norm.mean[:, 0].tolist() == approx([0.01, 0.01]) and algorithm.actor.norms[0].batches == 0
    assert not any(module.training for module in algorithm.modules())
    assert "critics.mlp.norms.0.variance" in algorithm.state_dict() and not algorithm.targets.averaged


def test_the_actors_loss_moves_its_own_statistics_and_reads_the_critics_running_ones():
    algorithm = crossq()
    loss, _ = algorithm.actor_loss(seen(4, 6), torch.zeros(2, 1))
    assert loss.item() == approx(-(5 * ONE + 0.5 * HALF_LOG_2PI))
    assert algorithm.actor.norms[0].mean.item() == approx(0.05) and algorithm.critics.mlp.norms[0].batches == 0


def test_the_actor_takes_every_third_update():
    algorithm = crossq()
    with torch.no_grad():
        for number in range(8):
            algorithm.learn(batch_of([0.0, 0], [0.0, 0], [0.0, 0]), number)
    assert (algorithm.critic_step.calls, algorithm.actor_step.calls) == (8, 2)


def test_after_its_warm_up_a_batch_is_renormalised_toward_the_running_statistics_within_limits():
    norm = BatchRenorm(3, 1, momentum=0.25, warmup=1).train()
    norm.weight.data.fill_(2), norm.bias.data.fill_(1)
    batch = torch.tensor([[1.0, 90, -20.1], [5, 110, -19.9]], requires_grad=True)
    norm.batches.fill_(1)
    found = norm(batch)
    # The first is within both limits. The others have r = 3, d = 5 and r = 1/3, d = −5.
    small = 0.1 / math.sqrt(0.011) / 3
    expected = torch.tensor([[ONE, 5 - 3, -5 - small], [5 * ONE, 5 + 3, -5 + small]])
    assert_close(found, 2 * expected + 1, atol=1e-3, rtol=0)
    assert gradient(found, batch) == approx([0] * 6, abs=1e-4)  # as in batch norm, a common shift changes nothing
    assert norm.mean[0].tolist() == approx([0.75, 25, -5]) and norm.variance[0, 0] == 0.75 + 1


def test_the_next_action_is_squashed_before_it_is_valued():
    algorithm = crossq()
    algorithm.critic_loss(batch_of([0.0], [0.0], [0.0]), torch.ones(1, 1))
    assert algorithm.critics.mlp.norms[0].mean[0, 1].item() == approx(0.01 * math.tanh(1) / 2)
