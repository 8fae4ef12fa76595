"""TD3."""

import math

import pytest
import torch
from by_hand import CONTINUOUS, LINE, batch_of, gradient, linear, numbers, seen, set_layer
from harness import Parts
from pytest import approx
from torch import tensor
from torch.testing import assert_close


def test_td3_takes_the_smaller_target_and_clips_its_smoothing():
    td3 = linear("td3", LINE)
    td3.target_critics.mlp.output.bias.data[:, 0] = tensor([4.0, 2])
    td3.target_critics.mlp.output.weight.data[:, 0, 1] = 1  # Q′ grows with the action
    _, outputs = td3.critic_loss(batch_of([0.0, 0], [1.0, 1], [0.5, 0.5]), tensor([[1.0], [100]]))
    assert_close(outputs["error"], tensor([1 + 0.5 * 2.2, 1 + 0.5 * 2.5]))


def test_polyak_averaging_and_acting_with_the_online_actor():
    td3 = linear("td3", LINE, tau=0.25)
    td3.actor.output.bias.data.fill_(1)
    with torch.no_grad():
        td3.update_targets()
    assert td3.target_actor.output.bias.item() == 0.25
    assert td3.act({"observation": torch.zeros(1, 1, 1)}, {}, None)[0].item() == pytest.approx(math.tanh(1))


def test_ou_noise_reverts_and_resets_with_its_own_envs_episode():
    parts = Parts(f"algo=ddpg env=toy_envs:Counter {CONTINUOUS} algo.noise=ou env.num_envs=2 env.backend=sync")
    parts.envs.copies[1].adapter.env.unwrapped.length = 9
    parts.collect(3)
    assert (parts.collector.state["ou_noise"].flatten() != 0).tolist() == [False, True]
    _, state = parts.algorithm.act(
        {"observation": torch.zeros(1, 1, 1)}, {"ou_noise": torch.ones(1, 1, 1)}, torch.ones(1, 1, 1)
    )
    assert state["ou_noise"].item() == pytest.approx(0.85 + 0.1)


def test_the_critics_loss_with_every_term():
    td3 = linear("td3", LINE, target_noise=0.2, target_noise_clip=0.3)
    set_layer(td3.actor.output, bias=-2)  # it has no part in this loss
    set_layer(td3.target_actor.output, 1, 0)  # π′(s) = tanh s
    set_layer(td3.critics.mlp.output, [[[1.0, 2]], [[-1, 4]]], [[0.0], [1]])  # s + 2a, and 1 − s + 4a
    set_layer(td3.target_critics.mlp.output, [[[0.0, 10]], [[0, -10]]], [[0.0], [12]])  # 10a, and 12 − 10a
    next_states = [math.atanh(action) for action in (0.3, 0.9, 0.5, -0.9)]
    weights = [0.4, 0.7, 1, 0.2]
    batch = batch_of([0.5, -1, 0, 0], [1.0, 2, 3, 4], [0.5, 0.9, 0.5, 0.1], weights, None, [1, 2, 0, 0], next_states)
    loss, outputs = td3.critic_loss(batch, tensor([[0.5], [1], [-9], [-1]]))

    # The next actions are 0.3 + 0.1, 0.9 + 0.2 within the bounds, 0.5 − 0.3 after the clip, and −0.9 − 0.2 likewise.
    targets = [1 + 0.5 * 4, 2 + 0.9 * 2, 3 + 0.5 * 2, 4 + 0.1 * -10]
    errors = [(first - target, second - target) for first, second, target in zip([2, 0, 0, 0], [2, -5, 1, 1], targets)]
    expected = sum(weight * (first**2 + second**2) for weight, (first, second) in zip(weights, errors)) / 4
    assert loss.item() == approx(expected, rel=1e-5)
    assert numbers(outputs) == approx({"loss/critic": expected, "train/mean_q": 1 / 8}, rel=1e-5)
    assert outputs["error"].tolist() == approx([(abs(first) + abs(second)) / 2 for first, second in errors], rel=1e-5)


def test_the_actor_maximises_the_first_online_critic():
    td3 = linear("td3", LINE)
    set_layer(td3.actor.output, 1, 0)
    set_layer(td3.critics.mlp.output, [[[0.0, 2]], [[0, -7]]], [[3.0], [0]])
    loss, outputs = td3.actor_loss(seen(math.atanh(0.5), math.atanh(-0.2)))
    assert loss.item() == outputs["loss/actor"].item() == approx(-(4 + 2.6) / 2)
    assert gradient(loss, td3.actor.output.bias) == approx([-2 * ((1 - 0.5**2) + (1 - 0.2**2)) / 2])


@pytest.mark.parametrize(("coef", "slope"), [(0, 0), (0.1, 0.1 * 2 * (20 - 2.5))])
def test_only_the_bounds_penalty_recovers_a_saturated_actor(coef, slope):
    td3 = linear("td3", LINE, bounds_coef=coef)
    set_layer(td3.actor.output, 0, 20)
    set_layer(td3.critics.mlp.output, [[[0.0, -2]], [[0, -2]]], [[0.0], [0]])
    assert gradient(td3.actor_loss(seen(0.0))[0], td3.actor.output.bias) == approx([slope])


def test_the_actor_and_the_targets_move_after_every_third_critic_step():
    td3, calls = linear("td3", LINE, actor_delay=3), []
    td3.critic_step = lambda *_: calls.append("critic") or {"error": None}
    td3.actor_step = lambda *_: calls.append("actor")
    td3.update_targets = lambda: calls.append("targets")
    for number in range(4):
        td3.learn(batch_of([0.0], [0.0], [0.0]), number)
    assert calls == ["critic"] * 3 + ["actor", "targets", "critic"]


@pytest.mark.parametrize(
    ("keys", "offset"),
    [
        ({}, 0.2 * 1.5),
        ({"noise": "ou"}, 0.1 - 0.15 * 0.1 + 0.2 * 1.5),
        ({"noise": "ou", "noise_theta": 3, "noise_dt": 0.04}, 0.1 - 3 * 0.1 * 0.04 + 0.2 * 0.2 * 1.5),
    ],
)
def test_exploration_adds_its_noise_within_the_bounds(keys, offset):
    td3 = linear("td3", LINE, noise_sigma=0.2, **keys)
    set_layer(td3.actor.output, bias=math.atanh(0.5))
    action, _ = td3.act(seen(0, 0, 0), {"ou_noise": torch.full((3, 1), 0.1)}, tensor([[1.5], [99], [-99]]))
    assert action.flatten().tolist() == approx([0.5 + offset, 1, -1])
