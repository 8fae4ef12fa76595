"""What the DQN family, TD3 and SAC share."""

from types import SimpleNamespace

import pytest
import torch
from by_hand import CONTINUOUS, LINE, RANDOM, linear, tabular
from harness import SMALL, Parts, train
from pytest import approx
from torch import nn
from torch.testing import assert_close

from rltrain.algorithms.off_policy.base import OffPolicy, mean_of_valid_steps


@pytest.mark.parametrize(("envs", "pause"), [(1, 5020), (4, 5020), (4, 2500)])
def test_target_syncs_and_updates_are_counted_in_env_steps(envs, pause, monkeypatch):
    calls = []
    monkeypatch.setattr(OffPolicy, "update_targets", lambda self: calls.append("sync"))
    monkeypatch.setattr("rltrain.algorithms.off_policy.dqn.DQN.learn", lambda *_: calls.append("update"))
    line = f"algo=dqn env=toy_envs:Counter env.num_envs={envs} algo.horizon={20 // envs} algo.target_every=501"
    line += " algo.updates_per_step=0.05 algo.warmup_steps=0 total_steps=5020 network.hidden=[] run_dir=r"
    train(f"{line} stop_at_step={pause}")
    train(line)
    assert (calls.count("sync"), calls.count("update")) == (10, 251)


@pytest.mark.parametrize(("algo", "actor_steps"), [("td3", 5), ("ddpg", 10), ("sac", 10)])
def test_every_network_trains_and_targets_follow(algo, actor_steps):
    parts = Parts(f"{SMALL[algo]} env=Pendulum network.activation=tanh")
    before = {name: parameter.clone() for name, parameter in parts.algorithm.named_parameters()}
    for _ in range(40):
        parts.learner.learn(parts.collect())
    assert (parts.algorithm.critic_step.calls, parts.algorithm.actor_step.calls) == (10, actor_steps)
    assert [name for name, parameter in parts.algorithm.named_parameters() if parameter.equal(before[name])] == []


@pytest.mark.parametrize("algo", ["td3", "sac"])
def test_warm_up_actions_are_uniform(algo):
    algorithm = tabular(f"algo={algo} {CONTINUOUS}")
    algorithm.advance(0, 10_000)
    action, _ = algorithm.act({"observation": torch.zeros(8000, 1, 1)}, {}, algorithm.noise(RANDOM, 1, 8000)[0])
    assert_close(action.histc(4, -1, 1) / 8000, torch.full((4,), 0.25), atol=0.02, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["rainbow", f"sac {CONTINUOUS}", f"td3 {CONTINUOUS}"])
def test_it_learns_to_answer_a_cue_within_the_bounds(algo):
    line = (
        "env=toy_envs:Match network.hidden=[32] algo.lr=1e-2 algo.batch_size=32 algo.warmup_steps=200 total_steps=700"
    )
    assert train(f"algo={algo} {line} algo.horizon=4 eval.episodes=20")["eval_return"] > 0.8


@pytest.mark.parametrize(("random_steps", "random_rollouts"), [(None, 4), (2, 2), (7, 7), (0, 0)])
def test_random_actions_may_end_before_or_after_updates_begin(random_steps, random_rollouts):
    line = f"algo=sac env=toy_envs:Counter network.hidden=[] algo.warmup_steps=4 algo.random_steps={random_steps}"
    parts, is_random, updates = Parts(line.replace("None", "null")), [], []
    parts.algorithm.learn = lambda batch, number: updates.append((parts.steps, number))
    for _ in range(8):
        parts.iterate()
        is_random.append(parts.algorithm.warming_up.item())
    assert is_random == [True] * random_rollouts + [False] * (8 - random_rollouts)
    assert updates == [(5, 0), (6, 1), (7, 2), (8, 3)]


def test_an_update_gets_its_importance_weights_and_sets_its_priorities():
    keys = "algo.prioritized=true algo.priority_alpha=0.5 algo.priority_beta=0.5 algo.priority_beta_schedule=constant"
    parts = Parts(f"algo=dqn env=toy_envs:Counter algo.warmup_steps=0 algo.horizon=2 algo.updates_per_step=1 {keys}")
    weights = []
    parts.algorithm.learn = lambda batch, _: (
        weights.append(batch.weight) or 1 + 15 * batch.observation["observation"][:, 0]
    )
    parts.iterate()
    assert parts.algorithm.replay.priorities.tree[torch.arange(2)].tolist() == approx([1, 4])
    assert [each.unique().tolist() for each in weights] == [[1], approx([0.5, 1])]


@pytest.mark.parametrize(("buffers", "mean"), [("copy", 8), ("average", 2)])
def test_a_targets_running_statistics_are_copied_or_averaged(buffers, mean):
    td3, online = linear("td3", LINE, tau=0.25), nn.BatchNorm1d(1)
    target = td3.target_of(online, buffers=buffers)
    with torch.no_grad():
        online.bias.fill_(4), online.running_mean.fill_(8), online.num_batches_tracked.fill_(12)
        assert target.running_mean == 0 and not target.bias.requires_grad
        td3.update_targets()
    assert [target.bias.item(), target.running_mean.item(), target.num_batches_tracked.item()] == [1, mean, 12]


@pytest.mark.parametrize("algo", ["td3", "sac"])
@pytest.mark.parametrize(("own_clip", "critic_norm"), [(None, 2), (5, 5)])
def test_the_critics_may_have_their_own_rate_and_clip(algo, own_clip, critic_norm):
    algorithm = linear(algo, LINE, lr=0.1, critic_lr=0.3, max_grad_norm=2, critic_max_grad_norm=own_clip)
    for step, norm, rate in ((algorithm.critic_step, critic_norm, 0.3), (algorithm.actor_step, 2, 0.1)):
        optimizer = step.optimizer
        optimizer.step(torch.full_like(optimizer.weights, 100))
        assert optimizer.moments["mean"].norm().item() == approx(0.1 * norm)
        assert_close(optimizer.weights, torch.full_like(optimizer.weights, -rate))  # Adam's first step is its rate


def test_no_update_is_lost_to_rounding():
    assert 0.29 * 100 < 29 and linear("dqn", warmup_steps=0, updates_per_step=0.29)._updates_by(100) == 29


def test_an_idle_step_is_left_out_of_an_actors_mean():
    values = torch.tensor([2.0, 99, 6])
    assert mean_of_valid_steps(values, {"history": SimpleNamespace(valid=torch.tensor([True, False, True]))}) == 4


def test_sequences_are_drawn_once_each_env_has_a_whole_one_and_fill_the_batch():
    memory = "network=gru network.memory={size:2,sequence_length:3,burn_in:1} network.hidden=[] preset=plain"
    parts = Parts(f"algo=dqn env=toy_envs:Counter {memory} env.num_envs=2 algo.warmup_steps=0 algo.batch_size=6")
    sizes = []
    parts.algorithm.learn = lambda batch, _: sizes.append((parts.steps, len(batch.reward)))
    for _ in range(4):
        parts.learner.learn(parts.collect(1))
    assert sizes == [(8, 6)]
