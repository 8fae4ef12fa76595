"""Attention over sets and graphs, and actions that pick an entity."""

import numpy as np
import pytest
import torch
from entity_envs import Auction, Signpost
from gymnasium.spaces import GraphInstance
from harness import SMALL, Parts, assert_resumes_exactly, rows, slow, train

from rltrain.errors import InputError
from rltrain.runtime.transfers import HOST, to_device

AUCTION = "env=entity_envs:Auction env.backend=sync"
PICKERS = {
    "ppo": SMALL["ppo"],
    "ppo-shared": f"{SMALL['ppo']} algo.share_torso=true",
    "ppo-gru": f"{SMALL['ppo']} network=gru network.memory={{size:4,sequence_length:2}}",
    "dqn": SMALL["dqn"],
    "dqn-gru": f"{SMALL['dqn']} network=gru network.memory={{size:4,sequence_length:2,burn_in:1}}",
    "rainbow": SMALL["rainbow"],
    "sac": SMALL["sac"],
    "pqn": "algo=pqn algo.horizon=8 env.num_envs=2 network.hidden=[8]",
}


def trained(line):
    parts = Parts(line)
    parts.iterate(3 if parts.plan.algo.horizon > 4 else 12)
    return parts.algorithm


def batch_of(algorithm, observation):
    batch = algorithm.spaces.blank(1)
    algorithm.spaces.write([observation], [{}], batch, 0)
    return to_device(batch, HOST)


@torch.no_grad()
def scores(algorithm, observation):
    """Each action's log-probability or Q-value, for one observation at the start of an episode."""
    batch, state = batch_of(algorithm, observation), algorithm.initial_state(1)
    if hasattr(algorithm, "network"):
        features, _ = algorithm.network.step(batch, state)
        return algorithm.network.head(features, batch).log_probs.flatten()
    if not hasattr(algorithm, "q"):
        return algorithm.policy(batch).log_probs.flatten()
    encoder = algorithm.q.encoder
    return algorithm.q.from_features(encoder.step(batch, state)[0] if state else encoder(batch), None)[0, 0, :, 0]


def table(places, lots, slots=5, padding=0.0):
    values = np.full((slots, 2), padding, np.float32)
    values[places] = lots
    present = np.isin(np.arange(slots), places).astype(np.int8)
    return {"lots": values, "lots_mask": present, "action_mask": present, "clock": np.ones(1)}


LOTS = np.array([[1050, 1], [930, 3], [1000, 2]], np.float32)


def assert_close(first, second):
    assert first.std() > 1e-5 and (first - second).abs().max() < 0.02 * first.std() + 3e-7


@pytest.mark.parametrize("name", [slow(name) if name.endswith("gru") else name for name in PICKERS])
def test_shuffling_the_rows_shuffles_the_scores_and_leaves_the_value(name):
    algorithm = trained(f"{PICKERS[name]} {AUCTION}")
    first, second = table([0, 1, 2], LOTS), table([4, 0, 3], LOTS)
    assert_close(scores(algorithm, first)[[0, 1, 2]], scores(algorithm, second)[[4, 0, 3]])
    values = [algorithm.state_value(batch_of(algorithm, each), algorithm.initial_state(1)) for each in (first, second)]
    assert values[0].item() == pytest.approx(values[1].item(), abs=1e-5)


@pytest.mark.parametrize("name", ["ppo", slow("rainbow")])
def test_neither_the_amount_of_padding_nor_its_values_have_an_effect(name):
    line = f"{PICKERS[name]} {AUCTION} env.kwargs.form=flagged"
    small, large = trained(line), Parts(f"{line} env.kwargs.slots=9").algorithm
    large.load_state_dict(small.state_dict())
    padded = table([8, 2, 5], LOTS, slots=9, padding=1e4)
    assert_close(scores(small, table([0, 1, 2], LOTS))[:3], scores(large, padded)[[8, 2, 5]])


def test_renumbering_a_graphs_nodes_and_edges_shuffles_the_scores():
    algorithm = trained(f"{SMALL['dqn']} {AUCTION} env.kwargs.form=graph")
    features = np.array([[0.1], [0.9]], np.float32)
    first = scores(algorithm, GraphInstance(LOTS, features, np.array([[0, 1], [1, 2]])))
    second = scores(algorithm, GraphInstance(LOTS[[2, 0, 1]], features[::-1], np.array([[2, 0], [1, 2]])))
    assert_close(first[:3], second[[1, 2, 0]])
    for edges, links in ((features[::-1], [[0, 1], [1, 2]]), (features, [[1, 0], [1, 2]])):
        assert not torch.allclose(first, scores(algorithm, GraphInstance(LOTS, edges, np.array(links))))


@pytest.mark.parametrize("form", ["table", "flagged", "sequence"])
def test_the_normaliser_pools_the_rows_and_leaves_out_the_padding(form):
    parts = Parts(f"{SMALL['ppo']} {AUCTION} env.kwargs.form={form}")
    rollout = parts.collect()
    with torch.no_grad():
        parts.learner.learn(rollout)
    numbers = rollout.observation["observation" if form == "sequence" else "observation.lots"].flatten()
    prices = numbers[numbers >= 900]
    moments = parts.algorithm.normalize_observation.moments["set0"]
    assert moments.count == len(prices) and moments.mean.shape == (2,)
    assert moments.mean[0].item() == pytest.approx(prices.mean().item())
    assert moments.variance[0].item() == pytest.approx(prices.var(correction=0).item(), rel=1e-3)


def test_beside_a_set_the_vector_is_clipped_to_the_range_of_training():
    algorithm = trained(f"{SMALL['ppo']} {AUCTION} env.kwargs.most=3")
    early, last, later = (scores(algorithm, table([0, 1, 2], LOTS) | {"clock": [clock]}) for clock in (1.0, 2.0, 4.0))
    assert torch.equal(last, later) and not torch.equal(early, last)


FAST_PPO = "algo=ppo algo.horizon=16 algo.epochs=4 algo.lr=3e-3 network.hidden=[16] network.entity_width=16"
FAST_DQN = "algo=dqn algo.warmup_steps=200 algo.batch_size=32 algo.gamma=0 network.hidden=[16] network.entity_width=16"
FAST_DQN += " algo.lr=1e-2"


def share_right(line, steps, env):
    """The share of greedy actions that earn 1."""
    parts = Parts(f"{line} total_steps={steps}")
    while parts.steps < steps:
        parts.iterate()
    rewards = []
    observation, _ = env.reset(seed=0)
    for _ in range(100):
        with torch.no_grad():
            action, _ = parts.algorithm.act(batch_of(parts.algorithm, observation), {}, None)
        observation, reward, ended, timed_out, _ = env.step(action.item())
        rewards.append(reward)
        observation = env.reset()[0] if ended or timed_out else observation
    return np.mean(rewards)


@pytest.mark.parametrize(
    ("line", "form"), [(FAST_PPO, "records"), (FAST_DQN, "table"), slow(FAST_PPO, "graph"), slow(FAST_DQN, "sequence")]
)
def test_it_learns_to_pick_the_best_entity(line, form):
    assert share_right(f"{line} {AUCTION} env.kwargs.form={form}", 1500, Auction(form)) > 0.85


def test_it_learns_what_only_the_edges_show():
    line = f"{FAST_PPO} env=entity_envs:Signpost env.backend=sync network.picks=observation"
    assert share_right(line, 1500, Signpost()) > 0.95


def test_an_action_after_the_rows_has_its_own_score():
    algorithm = trained(f"{SMALL['ppo']} {AUCTION} env.kwargs.passes=2 network.picks=lots")
    first, second = (table(places, LOTS) for places in ([0, 1, 2], [4, 0, 3]))
    first, second = (each | {"action_mask": np.append(each["action_mask"], [1, 1])} for each in (first, second))
    assert_close(scores(algorithm, first)[[0, 1, 2, 5, 6]], scores(algorithm, second)[[4, 0, 3, 5, 6]])


@pytest.mark.parametrize("line", [SMALL["ppo"], SMALL["sac"], slow(SMALL["td3"])])
def test_a_set_is_read_where_the_action_picks_nothing(line):
    algorithm = trained(f"{line} env=entity_envs:Centre env.max_entities=6")
    points = np.array([[0.5], [-0.2], [0.1]], np.float32)
    with torch.no_grad():
        first, second, other = (
            algorithm.act(batch_of(algorithm, each.copy()), {}, None)[0] for each in (points, points[::-1], points[:2])
        )
    assert torch.allclose(first, second, atol=1e-7) and not torch.allclose(first, other, atol=1e-7)


@pytest.mark.parametrize("name", ["mappo", "seac", "qmix"])
def test_a_team_picks(name):
    line = f"{SMALL[name]} env=entity_envs:Auctions env.backend=sync env.kwargs.form=graph total_steps=64"
    assert train(line)["eval_return"] > 0  # the env raises an error if padding is picked


@pytest.mark.parametrize("name", ["bc", slow("iql")])
def test_picking_is_learned_from_a_dataset(name, cli):
    assert cli("eval entity_envs:dearest env=entity_envs:Auction record=toy/expert episodes=60").code == 0
    line = f"algo={name} {AUCTION} algo.demonstrations=toy/expert network.hidden=[16] network.entity_width=8"
    line += " algo.batch_size=32 algo.lr=1e-2" + " algo.actor_lr=1e-2" * (name == "iql")
    train(f"{line} total_steps=100 eval.episodes=40 run_dir=r")
    assert rows("r")[-1]["eval/return"] > 0.9 * rows("r")[-1]["eval/length"]


@pytest.mark.parametrize(
    "line", [f"{SMALL['ppo']} env.kwargs.form=graph", slow(f"{SMALL['dqn']} env.kwargs.form=records")]
)
def test_it_resumes_exactly(line, capsys):
    assert_resumes_exactly(f"{line} {AUCTION}", capsys)


def test_a_frozen_attention_encoder_stands_still_while_the_scores_learn():
    parts = Parts(f"{SMALL['dqn']} {AUCTION} network.freeze=[encoder]")
    before = {name: weight.clone() for name, weight in parts.algorithm.q.state_dict().items()}
    parts.iterate(8)
    after = parts.algorithm.q.state_dict()
    assert {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])} == {"layers", "scores"}


def test_a_student_learns_to_pick_from_a_sequence_as_its_teacher_does():
    line = "algo=distill algo.teacher=entity_envs:dearest algo.lr=1e-2 network.hidden=[16] network.entity_width=8"
    train(f"{line} {AUCTION} env.kwargs.form=sequence total_steps=768 eval.episodes=40 run_dir=r")
    assert rows("r")[-1]["eval/return"] > 0.85 * rows("r")[-1]["eval/length"]


def test_check_takes_a_sequence(cli):
    result = cli("check env=entity_envs:Auction env.kwargs.form=records")
    assert result.code == 0 and "Sequence" in result.out, result.out + result.err


def test_a_smaller_task_can_start_a_larger_one():
    train(f"{SMALL['ppo']} {AUCTION} network.entity_width=8 total_steps=32 run_dir=small")
    train(f"{SMALL['ppo']} {AUCTION} env.kwargs.slots=9 total_steps=32 init_from=small run_dir=large")
    with pytest.raises(InputError, match="does not fit"):
        train(f"{SMALL['ppo']} {AUCTION} env.kwargs.passes=1 total_steps=32 init_from=small")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("env=CartPole network=attention", "needs a table of"),
        ("env=CartPole env.max_entities=4", "has neither"),
        (f"{AUCTION} network=attention +wrappers.frame_stack.frames=3", "under wrappers.frame_stack"),
        (f"{AUCTION} network.picks=clock", "is no table, Sequence or Graph of the observation. These are: lots."),
        (f"{AUCTION} network=mlp network.picks=lots", "Use network=attention"),
        (f"{AUCTION} network.actor_keys=[clock]", "must read it"),
        (f"{AUCTION} network.attention_heads=3", "must divide"),
        (f"{AUCTION} env.kwargs.form=sequence network.picks=observation env.max_entities=6", "each of the 6 rows"),
        ("env=entity_envs:Centre", "Set env.max_entities"),
        ("env=entity_envs:Centre env.max_entities=4 network.picks=observation", "needs a Discrete action"),
        ("env=entity_envs:Centre env.max_entities=3", "has 4 entities, but env.max_entities is 3"),
        (f"{AUCTION} env.kwargs.form=graph network.picks=observation env.max_edges=2", "env.max_edges is 2"),
    ],
)
def test_what_cannot_work_is_refused(line, message):
    with pytest.raises(InputError, match=message):
        train(f"{SMALL['ppo']} {line} total_steps=64")
