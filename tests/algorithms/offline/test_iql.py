"""IQL."""

import math

import numpy as np
import pytest
import torch
from by_hand import HALF_LOG_2PI, LINE, batch_of, gradient, linear, log, set_layer
from harness import Parts, rows, train
from pytest import approx
from recipes import write_dataset
from toy_envs import Counter, Match


def test_the_value_is_an_upper_expectile_of_the_lesser_target_critic():
    iql = linear("iql")
    set_layer(iql.target_critics.mlp.output, bias=[[0.0, 9], [9, 1]])
    set_layer(iql.value[1].output, bias=0.7)
    loss, outputs = iql.value_loss(batch_of([0, 1], [0.0, 0], [0.0, 0]))
    assert loss.item() == approx((0.3 * 0.7**2 + 0.7 * 0.3**2) / 2) and outputs["q"].tolist() == [0, 1]
    assert gradient(loss, iql.value[1].output.bias) == approx([0], abs=1e-6)


def test_the_actor_clones_with_capped_exponential_weights():
    iql = linear("iql", beta=3, max_weight=100)
    set_layer(iql.actor[1].output, bias=log(0.8, 0.2))
    set_layer(iql.value[1].output, bias=1)
    loss, _ = iql.actor_loss(batch_of([0, 1], [0.0, 0], [0.0, 0]), torch.tensor([1.5, 500]))
    assert loss.item() == approx(-(math.exp(1.5) * math.log(0.8) + 100 * math.log(0.2)) / 2)


def test_a_continuous_policy_is_an_unsquashed_gaussian_around_a_tanh():
    iql = linear("iql", LINE)
    set_layer(iql.actor[1].output, bias=math.atanh(0.5))
    iql.log_std.data.fill_(math.log(0.25))
    loss, _ = iql.actor_loss(batch_of([1.0], [0.0], [0.0]), torch.zeros(1))
    assert loss.item() == approx(2 + math.log(0.25) + HALF_LOG_2PI)


def test_the_critics_bootstrap_from_the_next_states_value():
    iql = linear("iql")
    set_layer(iql.critics.mlp.output, bias=[[9.0, 1], [9, 2]])
    set_layer(iql.value[1].output, 2)
    loss, _ = iql.critic_loss(batch_of([1], [3.0], [0.5], next_state=[4]))
    assert loss.item() == (1 - 7) ** 2 + (2 - 7) ** 2


@pytest.mark.parametrize(
    ("keys", "rewards"), [("", [125, 375, -500]), ("algo.return_range=null algo.reward_shift=-1", [0, 2, -5])]
)
def test_rewards_are_scaled_by_the_range_of_returns_and_shifted(keys, rewards):
    episodes = [(np.zeros((3, 1), "f"), [0, 0], [1.0, 3]), (np.zeros((2, 1), "f"), [0], [-4.0])]
    write_dataset("shown", Counter(), episodes)
    iql = Parts(f"algo=iql env=toy_envs:Counter algo.demonstrations=shown preset=plain algo.gamma=0.5 {keys}").algorithm
    batch = iql.gather(torch.arange(3), torch.ones(3))
    assert batch.reward.tolist() == rewards and batch.discount.tolist() == [0.5, 0, 0]


@pytest.mark.parametrize(("algo", "score"), [("iql algo.actor_lr=0.03 algo.tau=0.1", 1), ("bc", 0)])
def test_it_beats_a_demonstrator_that_is_mostly_wrong_and_cloning_does_not(algo, score):
    cases = [(cue, cue if number < 3 else 1 - cue) for cue in (0, 1) for number in range(10)]
    write_dataset("shown", Match(), [([cue, cue], [action], [float(cue == action)]) for cue, action in cases])
    line = "env=toy_envs:Match algo.demonstrations=shown network.hidden=[16] algo.lr=0.03 algo.batch_size=64"
    line += " eval.deterministic=true" + " algo.return_range=1" * (algo != "bc")
    assert train(f"algo={algo} {line} total_steps=300 log.every=100 eval.episodes=10 run_dir=r")["eval_return"] == score
    if score:  # the expectile 0.7 of a coin that pays 3 times in 10
        assert rows("r")[-1]["train/mean_value"] == approx(0.5, abs=0.05) and rows("r")[-1]["train/actor_lr"] < 0.01


def test_a_step_trains_value_actor_and_critics_in_that_order_and_then_moves_the_targets():
    write_dataset("shown", Counter(), [(np.zeros((2, 1), "f"), [0], [1.0])])
    iql, calls = Parts("algo=iql env=toy_envs:Counter algo.demonstrations=shown algo.tau=0.25").algorithm, []
    iql.value_step = lambda batch: calls.append("value") or {"q": "actor"}
    iql.actor_step = lambda batch, q: calls.append(q)
    iql.critic_step = lambda batch: calls.append("critic") or set_layer(iql.critics.mlp.output, bias=8)
    set_layer(iql.target_critics.mlp.output, bias=0)
    with torch.no_grad():
        iql.learn()
    assert calls == ["value", "actor", "critic"] and (iql.target_critics.mlp.output.bias == 2).all()


def test_the_normalisers_are_fitted_to_the_dataset():
    episodes = [(np.float32([[1], [3], [99]]), [0, 0], [2.0, 2]), (np.float32([[8], [99]]), [0], [4.0])]
    write_dataset("shown", Counter(), episodes)
    iql = Parts("algo=iql env=toy_envs:Counter algo.demonstrations=shown algo.gamma=0.5 wrappers=mujoco").algorithm
    assert iql.normalize_observation.by_name["vector"].mean.item() == approx(4)
    assert iql.normalize_reward.moments.mean.item() == approx((2 + 3 + 4) / 3)
