"""SAC."""

import math

import pytest
import torch
from by_hand import HALF_LOG_2PI, LINE, PLANE, batch_of, entropy_of, gradient, linear, log, numbers, seen, set_layer
from gymnasium.spaces import Discrete
from harness import SMALL, Parts, rows, train
from pytest import approx
from torch import tensor


def test_the_soft_target_starts_from_the_given_alpha():
    sac = linear("sac", LINE, alpha=0.3)
    sac.target_critics.mlp.output.bias.data[:, 0] = tensor([4.0, 2])
    _, outputs = sac.critic_loss(batch_of([0.0], [1.0], [0.5]), torch.zeros(1, 1))
    assert outputs["error"].item() == pytest.approx(1 + 0.5 * (2 + 0.3 * 0.5 * math.log(2 * math.pi)))
    assert sac.act({"observation": torch.zeros(9, 1, 1)}, {}, None)[0].eq(0).all()


@pytest.mark.parametrize(("mask", "value"), [(None, 2 + 0.3 * math.log(2)), ([True, False], 1)])
def test_the_discrete_soft_target_is_an_expectation_over_allowed_actions(mask, value):
    sac = linear("sac", alpha=0.3)
    sac.target_critics.mlp.output.bias.data[:] = tensor([[1.0, 5], [2, 3]])
    _, outputs = sac.critic_loss(batch_of([0], [1.0], [0.5], mask=mask), torch.zeros(1, 1))
    assert outputs["error"].item() == pytest.approx(1 + 0.5 * value)


@pytest.mark.parametrize(("target", "rises"), [(5, True), (-5, False)])
def test_alpha_moves_the_entropy_toward_its_target(target, rises):
    parts = Parts(f"{SMALL['sac']} env=Pendulum algo.alpha=1 algo.target_entropy={target}")
    assert (parts.iterate(40)["train/alpha"] > 1) == rises


def test_init_from_leaves_a_fixed_alpha_alone():
    line = f"{SMALL['sac']} env=Pendulum total_steps=24 eval.max_steps=2"
    train(f"{line} run_dir=a")
    train(f"{line} init_from=a algo.learn_alpha=false algo.alpha=0.01 run_dir=b")
    assert rows("b")[-1]["train/alpha"] == pytest.approx(0.01)


def continuous_sac():
    """The means are s and 0, and the deviations 0.5 and 1."""
    sac = linear("sac", PLANE, alpha=0.3)
    set_layer(sac.actor.output, [[1.0], [0], [0], [0]], [0, 0, math.log(0.5), 0])
    set_layer(sac.critics.mlp.output, [[[1.0, 2, 0]], [[0, -4, 1]]], [[0.0], [3]])  # s + 2a₁, and 3 − 4a₁ + a₂
    set_layer(sac.target_critics.mlp.output, [[[0.0, 10, 0]], [[0, -10, 0]]], [[0.0], [9]])  # 10a₁, and 9 − 10a₁
    return sac


# In the states 0.2 and −0.5, this noise draws u = (0.7, −2) and (−0.5, 0.4), and the action is tanh u.
NOISE = tensor([[1.0, -2], [0, 0.4]])
ACTIONS = [(math.tanh(0.7), math.tanh(-2)), (math.tanh(-0.5), math.tanh(0.4))]
MINUS_LOG_PROBS = [
    squares / 2 + 2 * HALF_LOG_2PI + math.log(0.5) + math.log(1 - first**2) + math.log(1 - second**2)
    for squares, (first, second) in zip([1 + 4, 0.4**2], ACTIONS)
]


def test_the_continuous_critics_loss_with_every_term():
    batch = batch_of([[0.5, 1], [-1, 0]], [1.0, 2], [0.5, 0.9], [0.4, 0.7], state=[1, 2], next_state=[0.2, -0.5])
    loss, _ = continuous_sac().critic_loss(batch, NOISE)
    first = 1 + 0.5 * (9 - 10 * ACTIONS[0][0] + 0.3 * MINUS_LOG_PROBS[0])
    second = 2 + 0.9 * (10 * ACTIONS[1][0] + 0.3 * MINUS_LOG_PROBS[1])
    expected = (0.4 * 2 * (2 - first) ** 2 + 0.7 * ((0 - second) ** 2 + (7 - second) ** 2)) / 2
    assert loss.item() == approx(expected, rel=1e-5)


def assert_actor_and_alpha_losses(sac, arguments, q, entropy, target_entropy):
    """`q` and `entropy` are the batch's means, and α is 0.3."""
    loss, outputs = sac.actor_loss(*arguments)
    actor = -(q + 0.3 * entropy)
    alpha = math.log(0.3) * (entropy - target_entropy)
    expected = {"loss/actor": actor, "loss/alpha": alpha, "train/entropy": entropy, "train/alpha": 0.3}
    assert numbers(outputs) == approx(expected, rel=1e-5)
    assert loss.item() == approx(actor + alpha, rel=1e-5)
    # Each of the two moves only its own parameters.
    assert gradient(loss, sac.log_alpha) == approx([entropy - target_entropy], rel=1e-5)
    assert not any(gradient(outputs["loss/alpha"], sac.actor.output.bias))
    return gradient(loss, sac.actor.output.bias)


def test_the_continuous_actors_and_alphas_losses():
    (a1, a2), (b1, _) = ACTIONS
    q = ((3 - 4 * a1 + a2) + (-0.5 + 2 * b1)) / 2  # the second critic is the smaller in the first state
    entropy = sum(MINUS_LOG_PROBS) / 2
    slopes = assert_actor_and_alpha_losses(continuous_sac(), (seen(0.2, -0.5), NOISE), q, entropy, target_entropy=-2)
    # Through the draw: da/dμ = 1 − a², and d log(1 − a²)/dμ = −2a.
    assert slopes[0] == approx(-(-4 * (1 - a1**2) + 2 * (1 - b1**2) + 0.3 * -2 * (a1 + b1)) / 2, rel=1e-5)


def discrete_sac(**keys):
    sac = linear("sac", Discrete(3), alpha=0.3, **keys)
    set_layer(sac.actor.output, bias=log(0.5, 0.3, 0.2))
    set_layer(sac.critics.mlp.output, bias=[[1.0, 5, 2], [2, 3, -1]])
    set_layer(sac.target_critics.mlp.output, bias=[[4.0, 0, 9], [6, -2, 7]])
    return sac


def test_the_discrete_critics_loss_with_every_term():
    loss, _ = discrete_sac().critic_loss(batch_of([1, 2], [1.0, 2], [0.5, 0.9], [0.4, 0.7]), None)
    value = 0.5 * 4 + 0.3 * -2 + 0.2 * 7 + 0.3 * entropy_of(0.5, 0.3, 0.2)
    first, second = 1 + 0.5 * value, 2 + 0.9 * value
    expected = (0.4 * ((5 - first) ** 2 + (3 - first) ** 2) + 0.7 * ((2 - second) ** 2 + (-1 - second) ** 2)) / 2
    assert loss.item() == approx(expected, rel=1e-5)


@pytest.mark.parametrize(("given", "target_entropy"), [(None, 0.5 * math.log(3)), (0, 0), (2.5, 2.5)])
def test_the_discrete_actors_and_alphas_losses(given, target_entropy):
    sac = discrete_sac(target_entropy=given)
    q = 0.5 * 1 + 0.3 * 3 + 0.2 * -1
    assert_actor_and_alpha_losses(sac, (seen(0, 0), None), q, entropy_of(0.5, 0.3, 0.2), target_entropy)


def test_with_a_mask_each_state_aims_for_half_of_the_entropy_that_it_can_have():
    observation = seen(0, 0) | {"mask": tensor([[[True, True, False]], [[False, False, True]]])}
    q = (5 / 8 * 1 + 3 / 8 * 3 - 1) / 2
    assert_actor_and_alpha_losses(discrete_sac(), (observation, None), q, entropy_of(5 / 8, 3 / 8) / 2, math.log(2) / 4)


def test_a_fixed_alpha_has_no_loss():
    loss, outputs = discrete_sac(learn_alpha=False).actor_loss(seen(0), None)
    assert loss.item() == approx(-(1.2 + 0.3 * entropy_of(0.5, 0.3, 0.2))) and "loss/alpha" not in outputs


def test_actions_are_squashed_draws_whose_deviation_is_bounded():
    sac = continuous_sac()
    assert sac.act(seen(0.2, -0.5), {}, NOISE)[0].flatten().tolist() == approx([*ACTIONS[0], *ACTIONS[1]])
    set_layer(sac.actor.output, bias=[0.0, 0, -99, 99])
    assert sac.policy(seen(0.0)).log_std.tolist() == [[-20, 2]]


def test_the_discrete_warm_up_ignores_the_policy_but_not_the_mask():
    sac = discrete_sac()
    observation = seen(0, 0) | {"mask": tensor([[[True, True, True]], [[True, True, False]]])}
    gumbel = tensor([0.0, 0.1, 0.2]).expand(2, 1, 3)
    assert sac.act(observation, {}, gumbel)[0].flatten().tolist() == [0, 0]
    sac.warming_up.fill_(True)
    assert sac.act(observation, {}, gumbel)[0].flatten().tolist() == [2, 1]
