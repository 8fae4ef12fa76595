"""TQC."""

import math

import torch
from by_hand import HALF_LOG_2PI, LINE, batch_of, linear, numbers, seen, set_layer
from pytest import approx


def tqc():
    algorithm = linear("tqc", LINE, quantiles=3, dropped_quantiles=1, alpha=0.5, learn_alpha=False)
    set_layer(algorithm.target_critics.mlp.output, bias=[[3.0, 1, 2], [4, 5, 6]])
    return algorithm


def test_the_top_atoms_are_dropped_from_the_pool_and_not_from_each_critic():
    algorithm = tqc()
    set_layer(algorithm.critics.mlp.output, bias=[[0.0, 0, 0], [9, 9, 9]])
    # With no noise, −log π is ½ log 2π, so this reward leaves half of the atoms 1, 2, 3 and 4 as the targets.
    batch = batch_of([0.0], [-0.5 * 0.5 * HALF_LOG_2PI], [0.5], weight=[0.4])
    loss, outputs = algorithm.critic_loss(batch, torch.zeros(1, 1))

    # The levels 1/6, 1/2 and 5/6 average ½, from below and from above.
    below = (0.5**2 / 2 + 0.5 + 1 + 1.5) / 4
    above = (8 + 7.5 + 7 + 6.5) / 4
    assert loss.item() == approx(0.4 * 0.5 * (below + above) / 2)
    assert outputs["error"].item() == approx((1.25 + 7.75) / 2)


def test_the_actor_maximises_the_mean_of_all_atoms():
    algorithm = tqc()
    set_layer(algorithm.critics.mlp.output, [0.0, 2], [[1.0, 2, 3], [4, 5, 6]])
    _, outputs = algorithm.actor_loss(seen(0), torch.ones(1, 1))
    entropy = 0.5 + HALF_LOG_2PI + math.log(1 - math.tanh(1) ** 2)
    assert numbers(outputs)["loss/actor"] == approx(-(3.5 + 2 * math.tanh(1) + 0.5 * entropy))


def test_the_next_action_is_squashed_before_it_is_valued():
    algorithm = tqc()
    set_layer(algorithm.target_critics.mlp.output, [0.0, 2], 0)
    _, outputs = algorithm.critic_loss(batch_of([0.0, 0], [0.0, 10], [1.0, 1]), torch.ones(2, 1))
    entropy = 0.5 + HALF_LOG_2PI + math.log(1 - math.tanh(1) ** 2)
    target = 2 * math.tanh(1) + 0.5 * entropy
    assert outputs["error"].tolist() == approx([target, 10 + target])
