"""A2C."""

import math

import torch
from by_hand import entropy_of, linear, log, numbers, rollout_of, samples_of, set_layer
from pytest import approx


def test_the_loss_with_every_term():
    a2c = linear("a2c", normalize_advantage=True, value_coef=0.3, entropy_coef=0.2)
    set_layer(a2c.network.head.logits, bias=log(0.8, 0.2))
    set_layer(a2c.network.value_head, 2, 1)  # V = 1, 3, 5
    samples = samples_of([0, 1, 2, 9], [0, 1, 0, 0], advantage=[1, 2, 6, 99], target=[2, 1, 8, 99])
    loss, outputs = a2c.loss(samples, torch.arange(3))

    std = math.sqrt((4 + 1 + 9) / 3)  # of the minibatch's centred advantages, −2, −1 and 3
    actor = -(-2 * math.log(0.8) - math.log(0.2) + 3 * math.log(0.8)) / std / 3
    critic = (1 + 4 + 9) / 3
    entropy = entropy_of(0.8, 0.2)
    assert numbers(outputs) == approx({"loss/actor": actor, "loss/critic": critic, "train/entropy": entropy})
    assert loss.item() == approx(actor + 0.3 * critic - 0.2 * entropy)


def test_an_absent_agent_counts_for_nothing_and_unshared_agents_have_a_loss_each():
    weight = [1, 1, 0, 0, 1, 0]  # two envs of three agents: the first is in one of them, and the last in neither
    samples = samples_of([0] * 6, [0] * 6, agents=3, weight=weight, target=[1, 2, 50, 50, 4, 50])
    for share_weights, expected in ((True, (1 + 4 + 16) / 3), (False, [1, (4 + 16) / 2, 0])):
        _, outputs = linear("a2c", agents=3, share_weights=share_weights).loss(samples, torch.arange(2))
        assert outputs["loss/critic"].tolist() == approx(expected)


def test_an_update_takes_one_step_toward_the_rollouts_returns():
    a2c = linear("a2c", optimizer="adam", lr=0.1)
    zeros = torch.zeros(4, 1, 1, 1)
    with torch.no_grad():
        a2c.update(rollout_of({"observation": zeros}, zeros.long(), torch.ones(4, 1, 1)))
    assert a2c.network.value_head.bias.item() == approx(0.1, rel=1e-3)  # Adam's first step is its rate
