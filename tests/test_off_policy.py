"""The DQN family, DDPG, TD3 and SAC."""

import itertools
import math

import pytest
import torch
from harness import SMALL, Parts, rows, train
from torch import tensor
from torch.testing import assert_close

import rltrain
from rltrain.algorithms.off_policy import OffPolicy
from rltrain.engine.randomness import Random
from rltrain.engine.ranks import Ranks
from rltrain.replay.buffer import Transitions
from rltrain.training.learner import Learner, build_algorithm

RANDOM = Random(0, torch.device("cpu"))


def tabular(line):
    """An algorithm whose networks are just their biases."""
    algorithm = Parts(f"env=toy_envs:Counter network.hidden=[] {line}").algorithm
    for name, parameter in algorithm.named_parameters():
        if name != "log_alpha":
            parameter.data.zero_()
    return algorithm


def batch_of(action, reward, discount, weight=None, mask=None):
    observation = {"vector": torch.zeros(len(reward), 1)}
    next_observation = observation | ({} if mask is None else {"mask": tensor([[mask]] * len(reward))})
    weight = tensor(weight or [1.0] * len(reward))
    return Transitions(observation, tensor(action)[:, None], tensor(reward), tensor(discount), next_observation, weight)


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
    assert dqn.q({"vector": tensor([[1.0], [2]])})[..., 0].tolist() == [[9, 11], [18, 22]]


def test_duelings_streams_part_before_the_last_hidden_layer():
    q = Parts("algo=dqn env=toy_envs:Counter algo.dueling=true network.hidden=[1,1]").algorithm.q
    for layer, weight in zip([*q.layers, *q.value_layers], ([2.0], [3.0], [1.0, 2], [5.0], [7.0]), strict=True):
        layer.weight.data[0], layer.bias.data[0] = tensor(weight)[:, None], 0
    assert q({"vector": torch.ones(1, 1)}).flatten().tolist() == [70 - 3, 70 + 3]  # V = 2·5·7 and A = 2·3·(1, 2)


def test_each_env_draws_its_own_epsilon_and_evaluation_has_no_noise():
    dqn, observation = tabular("algo=dqn algo.epsilon=0.5"), {"vector": torch.zeros(4000, 1, 1)}
    assert dqn.act(observation, {}, dqn.noise(RANDOM, 1, 4000)[0])[0].float().mean().item() == pytest.approx(
        0.25, abs=0.03
    )
    rainbow = Parts("algo=rainbow env=toy_envs:Counter").algorithm
    assert len(rainbow.act(observation, {}, rainbow.noise(RANDOM, 1, 4000)[0])[0].unique()) == 2
    assert len(rainbow.act(observation, {}, None)[0].unique()) == 1


@pytest.mark.parametrize(("envs", "pause"), [(1, 5020), (4, 5020), (4, 2500)])
def test_target_syncs_and_updates_are_counted_in_env_steps(envs, pause, monkeypatch):
    calls = []
    monkeypatch.setattr(OffPolicy, "update_targets", lambda self: calls.append("sync"))
    monkeypatch.setattr("rltrain.algorithms.dqn.DQN.learn", lambda *_: calls.append("update"))
    line = f"algo=dqn env=toy_envs:Counter env.num_envs={envs} algo.horizon={20 // envs} algo.target_every=501"
    line += " algo.updates_per_step=0.05 algo.warmup_steps=0 total_steps=5020 network.hidden=[] run_dir=r"
    train(f"{line} stop_at_step={pause}")
    train(line)
    assert (calls.count("sync"), calls.count("update")) == (10, 251)


CONTINUOUS = "env.kwargs.continuous=true"


def test_td3_takes_the_smaller_target_and_clips_its_smoothing():
    td3 = tabular(f"algo=td3 {CONTINUOUS}")
    td3.target_critics.mlp.output.bias.data[:, 0] = tensor([4.0, 2])
    td3.target_critics.mlp.output.weight.data[:, 0, 1] = 1  # Q′ grows with the action
    _, outputs = td3.critic_loss(batch_of([0.0, 0], [1.0, 1], [0.5, 0.5]), tensor([[1.0], [100]]))
    assert_close(outputs["error"], tensor([1 + 0.5 * 2.2, 1 + 0.5 * 2.5]))


@pytest.mark.parametrize(("algo", "actor_steps"), [("td3", 5), ("ddpg", 10), ("sac", 10)])
def test_every_network_trains_and_targets_follow(algo, actor_steps):
    parts = Parts(f"{SMALL[algo]} env=Pendulum network.activation=tanh")
    before = {name: parameter.clone() for name, parameter in parts.algorithm.named_parameters()}
    for _ in range(40):
        parts.learner.learn(parts.collect())
    assert (parts.algorithm.critic_step.calls, parts.algorithm.actor_step.calls) == (10, actor_steps)
    assert [name for name, parameter in parts.algorithm.named_parameters() if parameter.equal(before[name])] == []


def test_polyak_averaging_and_acting_with_the_online_actor():
    td3 = tabular(f"algo=td3 {CONTINUOUS} algo.tau=0.25")
    td3.actor.output.bias.data.fill_(1)
    with torch.no_grad():
        td3.update_targets()
    assert td3.target_actor.output.bias.item() == 0.25
    assert td3.act({"vector": torch.zeros(1, 1, 1)}, {}, None)[0].item() == pytest.approx(math.tanh(1))


def test_ou_noise_reverts_and_resets_with_its_own_envs_episode():
    parts = Parts(f"algo=ddpg env=toy_envs:Counter {CONTINUOUS} algo.noise=ou env.num_envs=2 env.backend=sync")
    parts.envs.copies[1].adapter.env.unwrapped.length = 9
    parts.collect(3)
    assert (parts.collector.state["drift"].flatten() != 0).tolist() == [False, True]
    _, state = parts.algorithm.act(
        {"vector": torch.zeros(1, 1, 1)}, {"drift": torch.ones(1, 1, 1)}, torch.ones(1, 1, 1)
    )
    assert state["drift"].item() == pytest.approx(0.85 + 0.1)


@pytest.mark.parametrize("algo", ["td3", "sac"])
def test_warm_up_actions_are_uniform(algo):
    algorithm = tabular(f"algo={algo} {CONTINUOUS}")
    algorithm.advance(0, 10_000)
    action, _ = algorithm.act({"vector": torch.zeros(8000, 1, 1)}, {}, algorithm.noise(RANDOM, 1, 8000)[0])
    assert_close(action.histc(4, -1, 1) / 8000, torch.full((4,), 0.25), atol=0.02, rtol=0)


def test_the_soft_target_starts_from_the_given_alpha():
    sac = tabular(f"algo=sac {CONTINUOUS} algo.alpha=0.3")
    sac.target_critics.mlp.output.bias.data[:, 0] = tensor([4.0, 2])
    _, outputs = sac.critic_loss(batch_of([0.0], [1.0], [0.5]), torch.zeros(1, 1))
    assert outputs["error"].item() == pytest.approx(1 + 0.5 * (2 + 0.3 * 0.5 * math.log(2 * math.pi)))
    assert sac.act({"vector": torch.zeros(9, 1, 1)}, {}, None)[0].eq(0).all()


@pytest.mark.parametrize(("mask", "value"), [(None, 2 + 0.3 * math.log(2)), ([True, False], 1)])
def test_the_discrete_soft_target_is_an_expectation_over_allowed_actions(mask, value):
    sac = tabular("algo=sac algo.alpha=0.3")
    sac.target_critics.mlp.output.bias.data[:] = tensor([[1.0, 5], [2, 3]])
    _, outputs = sac.critic_loss(batch_of([0], [1.0], [0.5], mask=mask), torch.zeros(1, 1))
    assert outputs["error"].item() == pytest.approx(1 + 0.5 * value)


@pytest.mark.parametrize(("target", "rises"), [(5, True), (-5, False)])
def test_alpha_moves_the_entropy_toward_its_target(target, rises):
    parts = Parts(f"{SMALL['sac']} env=Pendulum algo.alpha=1 algo.target_entropy={target}")
    assert (parts.iterate(40)["train/alpha"] > 1) == rises


@pytest.mark.parametrize(
    "algo", ["dqn", "c51", "rainbow", "sac", f"sac {CONTINUOUS}", f"td3 {CONTINUOUS}", f"ddpg {CONTINUOUS}"]
)
def test_it_learns_to_answer_a_cue(algo):
    line = (
        "env=toy_envs:Match network.hidden=[32] algo.lr=1e-2 algo.batch_size=32 algo.warmup_steps=200 total_steps=700"
    )
    assert train(f"algo={algo} {line} algo.horizon=4 eval.episodes=20")["eval_return"] > 0.8


def test_a_loaded_policy_explores_as_it_did_at_its_step():
    train(f"{SMALL['dqn']} env=toy_envs:Match algo.epsilon_final=0 algo.warmup_steps=50 total_steps=40 run_dir=r")
    policy = rltrain.load("r")
    assert {policy.act(0, deterministic=False) for _ in range(50)} == {policy.act(0)}


def test_init_from_leaves_a_fixed_alpha_alone():
    line = f"{SMALL['sac']} env=Pendulum total_steps=24 eval.max_steps=2"
    train(f"{line} run_dir=a")
    train(f"{line} init_from=a algo.learn_alpha=false algo.alpha=0.01 run_dir=b")
    assert rows("b")[-1]["train/alpha"] == pytest.approx(0.01)
