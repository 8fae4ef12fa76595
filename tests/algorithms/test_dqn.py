"""DQN."""

import itertools

import pytest
import torch
from by_hand import RANDOM, batch_of, tabular
from harness import SMALL, Parts, train
from torch import tensor
from torch.testing import assert_close

import rltrain
from rltrain.engine.ranks import Ranks
from rltrain.training.learner import Learner, build_algorithm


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
    dqn = tabular(f"algo=dqn algo.double={double} algo.loss=squared")
    dqn.q.layers[0].bias.data[0], dqn.target_q.layers[0].bias.data[0] = tensor([2.0, 1]), tensor([3.0, 7])
    loss, outputs = dqn.loss(batch_of([0, 1], [1.0, 5], [0.5, 0], weight=[0.1, 1.0], mask=mask), None)
    errors = [2 - (1 + 0.5 * following), 1 - 5]
    assert outputs["error"].tolist() == errors
    assert loss.item() == pytest.approx((0.1 * errors[0] ** 2 + errors[1] ** 2) / 2)


def test_the_categorical_target_uses_each_samples_own_discount():
    c51 = tabular("algo=c51 algo.atoms=3 algo.value_min=0 algo.value_max=2")
    c51.target_q.layers[0].bias.data[0] = tensor([9.0, -30, -30, -30, -30, 9])  # action 1 surely returns 2
    probabilities = tensor([0.5, 0.3, 0.2])
    c51.q.layers[0].bias.data[0, :3] = probabilities.log()
    _, outputs = c51.loss(batch_of([0, 0, 0], [0.0, 0, 0], [0.0, 0.5, 1]), None)
    assert_close(outputs["error"], -probabilities.log())


def test_dueling_subtracts_the_mean_over_actions_not_over_the_batch():
    dqn = tabular("algo=dqn algo.dueling=true")
    dqn.q.value_layers[0].weight.data[0], dqn.q.layers[0].weight.data[0] = tensor([[10.0]]), tensor([[1.0], [3]])
    assert dqn.q({"observation": tensor([[1.0], [2]])})[..., 0].tolist() == [[9, 11], [18, 22]]


def test_duelings_streams_part_before_the_last_hidden_layer():
    q = Parts("algo=dqn env=toy_envs:Counter algo.dueling=true network.hidden=[1,1]").algorithm.q
    for layer, weight in zip([*q.layers, *q.value_layers], ([2.0], [3.0], [1.0, 2], [5.0], [7.0]), strict=True):
        layer.weight.data[0], layer.bias.data[0] = tensor(weight)[:, None], 0
    assert q({"observation": torch.ones(1, 1)}).flatten().tolist() == [70 - 3, 70 + 3]  # V = 2·5·7 and A = 2·3·(1, 2)


def test_each_env_draws_its_own_epsilon_and_evaluation_has_no_noise():
    dqn, observation = tabular("algo=dqn algo.epsilon=0.5"), {"observation": torch.zeros(4000, 1, 1)}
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
