"""A policy for sets evaluates, loads and exports at other sizes than it was trained at."""

import csv
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from entity_envs import Auction
from harness import SMALL, rows, slow, train

import rltrain
from rltrain.errors import InputError

AUCTION = "env=entity_envs:Auction env.backend=sync total_steps=48 run_dir=r"
SCORER = "network=entity_envs:Scorer network.picks=lots"


@pytest.mark.parametrize(
    ("name", "form", "network"),
    [("ppo", "table", ""), ("dqn", "graph", ""), ("ppo", "flagged", SCORER), slow("sac", "records", "network=gru")],
)
def test_a_policy_plays_a_larger_env(name, form, network, cli):
    train(f"{SMALL[name]} {AUCTION} {network} env.kwargs.form={form} eval.kwargs.slots=7 eval.episodes=20")
    assert rows("r")[-1]["eval/length"] > 3.5  # which is the mean length with 5 slots
    result = cli("eval r entity_envs:dearest random env.kwargs.slots=8 deterministic=false episodes=20 out=all.csv")
    assert result.code == 0, result.err
    episodes = list(csv.DictReader(Path("all.csv").read_text().splitlines()))
    assert max(float(episode["length"]) for episode in episodes if episode["policy"] == "r") == 8
    assert all(episode["return"] == f"{episode['length']}.0" for episode in episodes if episode["policy"] == "dearest")


@pytest.mark.parametrize("network", ["", SCORER])
def test_a_loaded_policy_gives_the_same_answers_with_more_padding(network):
    train(f"{SMALL['ppo']} {AUCTION} {network}")
    policy = rltrain.load("r", trust=True)
    small = Auction().reset(seed=1)[0]
    large = small | {
        "lots": np.pad(small["lots"], [(4, 0), (0, 0)]),
        "action_mask": np.pad(small["action_mask"], (4, 0)),
    }
    assert policy.distribution(large) == pytest.approx(np.pad(policy.distribution(small), (4, 0)), abs=1e-6)
    assert policy.value(large) == pytest.approx(policy.value(small), abs=1e-5)
    action = policy.act(small, deterministic=True)
    batch = {key: np.stack([value] * 2) for key, value in large.items()}
    assert policy.act_batch(batch, deterministic=True).tolist() == [action + 4] * 2
    assert large["action_mask"][policy.act(large, deterministic=False)]


def test_a_loaded_policy_and_its_export_take_a_longer_sequence(cli):
    train(f"{SMALL['ppo']} {AUCTION} env.kwargs.form=sequence")
    policy = rltrain.load("r")
    lots = Auction("sequence", 30).reset(seed=0)[0]
    expected = policy.distribution(lots)
    assert len(lots) > 20 and (expected > 0).sum() == len(lots)
    assert policy.act_batch([lots[:2], lots], deterministic=True)[1] == expected.argmax()
    with pytest.raises(InputError, match="Give act_batch a list"):
        policy.act_batch(lots[None])

    assert cli("export r entities=40").code == 0
    padded = np.pad(lots, [(0, 40 - len(lots)), (0, 0)], constant_values=5)
    feeds = {"observation": padded[None], "observation_mask": (np.arange(40) < len(lots)).astype(np.int8)[None]}
    (probabilities,) = onnxruntime.InferenceSession("r/policy.onnx").run(["probabilities"], feeds)
    assert probabilities[0] == pytest.approx(np.pad(expected, (0, 40 - len(expected))), abs=1e-6)
    assert "the sets are observation" in cli("export r entities={lots:3}").err
    assert "Leave out edges=" in cli("export r edges=3").err


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        f"{SMALL['dqn']} env.kwargs.form=graph",
        f"{SMALL['dqn']} env=entity_envs:Signpost network.picks=observation",
        f"{SMALL['sac']} env.kwargs.form=records env.kwargs.passes=1 network.picks=observation env.max_entities=5",
        f"{SMALL['ppo']} env.kwargs.form=flagged network=gru",
        f"{SMALL['ppo']} {SCORER}",
        f"{SMALL['seac']} env=entity_envs:Auctions",
        f"{SMALL['td3']} env=entity_envs:Centre env.max_entities=4",
    ],
)
def test_every_kind_of_set_exports_at_another_size(line, cli):
    train(f"{AUCTION.replace('env=entity_envs:Auction', '') if 'env=' in line else AUCTION} {line}")
    result = cli("export r entities=9 trust=true")  # which compares the file with the policy
    assert result.code == 0 and "batch × 9" in result.out, result.err


def test_a_sequence_cannot_be_recorded(cli):
    result = cli("eval entity_envs:dearest env=entity_envs:Auction env.kwargs.form=sequence record=toy/expert")
    assert "which a Minari dataset cannot hold" in result.err
