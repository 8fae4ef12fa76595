"""DQN."""

import itertools

import numpy as np
import pytest
import torch
from by_hand import RANDOM, batch_of, entropy_of, gradient, linear, log, numbers, rollout_of, seen, set_layer
from harness import SMALL, Parts, train
from pytest import approx
from torch import tensor
from torch.testing import assert_close

import rltrain
from rltrain.learner.build import build_algorithm
from rltrain.learner.learner import Learner
from rltrain.runtime.ranks import Ranks


def test_all_64_combinations_update_every_parameter_and_stay_finite():
    parts = Parts(f"{SMALL['dqn']} env=CartPole algo.warmup_steps=0 network.activation=tanh algo.atoms=5")
    rollout, plan = parts.collect(4), parts.plan
    for values in itertools.product([False, True], repeat=6):
        switches = dict(zip(("double", "dueling", "noisy", "prioritized", "categorical"), values))
        changes = {f"algo.{key}": on for key, on in switches.items()} | {"algo.n_step": 3 if values[5] else 1}
        algorithm = build_algorithm(plan.settings.changed(changes), plan.spaces, plan.device, Ranks())
        before = [parameter.clone() for parameter in algorithm.q.parameters()]
        with torch.no_grad():
            Learner(algorithm).learn(rollout)
        for old, new in zip(before, algorithm.q.parameters()):
            assert new.isfinite().all() and not new.equal(old), changes


@pytest.mark.parametrize(
    ("double", "mask", "following"),
    [(False, None, 7), (True, None, 3), (False, [True, False], 3), (True, [False, True], 7)],
)
def test_q_targets_losses_and_priorities(double, mask, following):
    dqn = linear("dqn", double=double, loss="squared")
    dqn.q.layers[0].bias.data[0], dqn.target_q.layers[0].bias.data[0] = tensor([2.0, 1]), tensor([3.0, 7])
    loss, outputs = dqn.loss(batch_of([0, 1], [1.0, 5], [0.5, 0], weight=[0.1, 1.0], mask=mask), None)
    errors = [2 - (1 + 0.5 * following), 1 - 5]
    assert outputs["error"].tolist() == errors
    assert loss.item() == pytest.approx((0.1 * errors[0] ** 2 + errors[1] ** 2) / 2)


def test_the_categorical_target_uses_each_samples_own_discount():
    c51 = linear("c51", atoms=3, value_min=0, value_max=2)
    c51.target_q.layers[0].bias.data[0] = tensor([9.0, -30, -30, -30, -30, 9])  # action 1 surely returns 2
    probabilities = tensor([0.5, 0.3, 0.2])
    c51.q.layers[0].bias.data[0, :3] = probabilities.log()
    _, outputs = c51.loss(batch_of([0, 0, 0], [0.0, 0, 0], [0.0, 0.5, 1]), None)
    assert_close(outputs["error"], -probabilities.log())


def test_dueling_subtracts_the_mean_over_actions_not_over_the_batch():
    dqn = linear("dqn", dueling=True)
    dqn.q.value_layers[0].weight.data[0], dqn.q.layers[0].weight.data[0] = tensor([[10.0]]), tensor([[1.0], [3]])
    assert dqn.q({"observation": tensor([[1.0], [2]])})[..., 0].tolist() == [[9, 11], [18, 22]]


def test_duelings_streams_part_before_the_last_hidden_layer():
    q = Parts("algo=dqn env=toy_envs:Counter preset=plain algo.dueling=true network.hidden=[1,1]").algorithm.q
    for layer, weight in zip([*q.layers, *q.value_layers], ([2.0], [3.0], [1.0, 2], [5.0], [7.0]), strict=True):
        layer.weight.data[0], layer.bias.data[0] = tensor(weight)[:, None], 0
    assert q({"observation": torch.ones(1, 1)}).flatten().tolist() == [70 - 3, 70 + 3]  # V = 2·5·7 and A = 2·3·(1, 2)


def test_each_env_draws_its_own_epsilon_and_evaluation_has_no_noise():
    dqn, observation = linear("dqn", epsilon=0.5), {"observation": torch.zeros(4000, 1, 1)}
    assert dqn.act(observation, {}, dqn.noise(RANDOM, 1, 4000)[0])[0].float().mean().item() == pytest.approx(
        0.25, abs=0.03
    )
    rainbow = Parts("algo=rainbow env=toy_envs:Counter").algorithm
    assert len(rainbow.act(observation, {}, rainbow.noise(RANDOM, 1, 4000)[0])[0].unique()) == 2
    assert len(rainbow.act(observation, {}, None)[0].unique()) == 1


def test_a_loaded_policy_explores_as_it_did_at_its_step():
    train(f"{SMALL['dqn']} env=toy_envs:Match algo.epsilon_final=0 algo.warmup_steps=50 total_steps=40 run_dir=r")
    policy = rltrain.load("r")
    assert {policy.act(0, deterministic=False) for _ in range(50)} == {policy.act(0)}


@pytest.mark.parametrize(
    ("kind", "losses", "slopes"), [("huber", (0.5**2 / 2, 2.5), (0.5, -1)), ("squared", (0.25, 9), (1, -6))]
)
def test_the_weighted_loss_and_its_gradient(kind, losses, slopes):
    dqn = linear("dqn", loss=kind, double=True)
    set_layer(dqn.q.layers[0], [[1.0], [-1]], [2.0, 1])  # Q(s) = (2 + s, 1 − s)
    set_layer(dqn.target_q.layers[0], [[0.0], [1]], [3.0, 7])  # Q′(s) = (3, 7 + s)
    batch = batch_of([0, 1], [1.0, -2], [0.5, 0.8], weight=[0.4, 0.7], state=[1, 2], next_state=[1, -2])
    loss, outputs = dqn.loss(batch, None)
    assert outputs["error"].tolist() == approx([3 - (1 + 0.5 * 3), -1 - (-2 + 0.8 * 5)])
    assert loss.item() == approx((0.4 * losses[0] + 0.7 * losses[1]) / 2)
    assert gradient(loss, dqn.q.layers[0].bias) == approx([0.4 * slopes[0] / 2, 0.7 * slopes[1] / 2])
    assert numbers(outputs) == approx({"loss/critic": loss.item(), "train/mean_q": (3 - 1) / 2})


def test_the_weighted_categorical_loss():
    c51 = linear("c51", atoms=3, value_min=-2, value_max=2)
    set_layer(c51.q.layers[0], bias=log(0.5, 0.3, 0.2, 0.1, 0.6, 0.3))  # Q = −0.6 and 0.4
    set_layer(c51.target_q.layers[0], bias=log(0.2, 0.3, 0.5, 0.6, 0.3, 0.1))  # so a* is the first
    loss, outputs = c51.loss(batch_of([0, 1], [1.5, -0.5], [0.5, 0.5], weight=[0.4, 0.7]), None)

    # The atoms move to 0.5, 1.5 and 2.5, which is clipped; and to −1.5, −0.5 and 0.5.
    first = [0, 0.2 * 0.75 + 0.3 * 0.25, 0.2 * 0.25 + 0.3 * 0.75 + 0.5]
    second = [0.2 * 0.75 + 0.3 * 0.25, 0.2 * 0.25 + 0.3 * 0.75 + 0.5 * 0.75, 0.5 * 0.25]
    cross_entropies = [-np.dot(first, log(0.5, 0.3, 0.2)), -np.dot(second, log(0.1, 0.6, 0.3))]
    expected = (0.4 * cross_entropies[0] + 0.7 * cross_entropies[1]) / 2
    assert loss.item() == approx(expected)
    assert numbers(outputs) == approx(
        {"loss/critic": expected, "train/mean_q": -0.1, "train/target_clip_fraction": 0.25}, abs=1e-6
    )
    kls = [cross_entropies[0] - entropy_of(*first[1:]), cross_entropies[1] - entropy_of(*second)]
    assert outputs["error"].tolist() == approx(kls, abs=1e-6)


def test_each_pass_through_a_noisy_network_has_its_own_noise():
    """With noise n on each output and none on the input, Q(s, a) = sign(nₐ) √|nₐ|."""
    dqn = linear("dqn", noisy=True, double=True)
    for network in (dqn.q, dqn.target_q):
        network.layers[0].bias_sigma.data.fill_(1)
    noise = tensor([[0.0, 4, 1], [0, 9, 25], [0, 1, -1]])  # for Q(s, a), for Q′(s′, ·) and for choosing a*
    assert dqn.loss(batch_of([0], [0.0], [1.0]), noise)[1]["error"].item() == 2 - 3


def test_exploring_takes_only_allowed_actions_and_the_warm_up_always_explores():
    dqn = linear("dqn", epsilon=0.5)
    set_layer(dqn.q.layers[0], bias=[1.0, 0])
    observation = seen(0, 0, 0) | {"mask": tensor([[[True, True]], [[True, True]], [[True, False]]])}
    noise = tensor([[-0.1, 0, 1], [0.1, 0, 1], [-0.1, 0, 1]])  # whether to explore, and then each action's draw
    assert dqn.act(observation, {}, noise)[0].flatten().tolist() == [1, 0, 0]
    dqn.warming_up.fill_(True)
    assert dqn.act(observation, {}, noise)[0].flatten().tolist() == [1, 1, 0]


@pytest.mark.parametrize(("value_max", "warnings"), [(2, 1), (4, 0)])
def test_targets_that_pile_up_at_an_edge_get_one_warning(value_max, warnings, capsys):
    """Each step pays 1 and γ is 0.75, so the discounted return is 4."""
    line = f"{SMALL['c51']} env=toy_envs:Counter env.kwargs.length=20 algo.gamma=0.75 algo.atoms=5 algo.value_min=0"
    train(f"{line} algo.value_max={value_max} total_steps=48 log.every=8")
    assert capsys.readouterr().out.count("pile up") == warnings


def test_the_target_network_is_copied_once_for_each_period_that_a_rollout_completes():
    dqn, copies = linear("dqn", target_every=10, warmup_steps=0, updates_per_step=1e-9), []
    dqn.update_targets = lambda: copies.append(dqn.steps)
    dqn.replay.add = lambda rollout: None
    zeros = torch.zeros(4, 1, 1, 1)
    for steps in range(0, 32, 4):
        dqn.advance(steps, 100)
        dqn.update(rollout_of({"observation": zeros}, zeros.long(), zeros[..., 0]))
    assert copies == [8, 16, 28]
