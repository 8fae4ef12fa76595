"""`network.freeze`."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from harness import SMALL, Parts, assert_resumes_exactly, train

import rltrain
from rltrain.checkpoint.store import Checkpoints
from rltrain.errors import InputError
from rltrain.runs.folder import RunFolder

BACKBONE = "network=toy_networks:Backbone"
REPLAY = SMALL["sac"].partition(" ")[2]


class Camera(gym.Env):
    action_space = gym.spaces.Discrete(2)
    observation_space = gym.spaces.Dict(
        {"camera": gym.spaces.Box(0, 255, (36, 36, 3), np.uint8), "joints": gym.spaces.Box(-1, 1, (2,))}
    )

    def reset(self, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def weights_of(folder):
    return Checkpoints(RunFolder(folder).checkpoints).read("latest")["weights"]


def changed(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize(
    "line",
    [f"{SMALL['ppo']} env=CartPole", f"{SMALL['dqn']} env=CartPole algo.target_every=8", f"algo=crossq {REPLAY}"],
    ids=["ppo", "dqn", "crossq"],
)
def test_a_backbone_its_batch_statistics_and_its_normaliser_stand_still(line):
    line = f"env=Pendulum {line} {BACKBONE} preset=none total_steps=64 network.critic_hidden=[8]"
    train(f"{line} run_dir=first")
    train(f"{line} run_dir=second init_from=first network.freeze=[backbone]")
    before = weights_of("first")
    # A target network lagged behind, so it may move, but only to the values that are frozen.
    before |= {name: before[name.removeprefix("target_")] for name in before if name.startswith("target_")}
    moved = changed(before, weights_of("second"))
    assert any(name.startswith("normalize_observation") for name in before)
    assert not [name for name in moved if ".backbone." in name or name.startswith("normalize_observation")]
    assert {name for name in before if ".neck." in name} <= moved


@pytest.mark.parametrize("name", ["ppo", "sac", "td3", "td7", "crossq"])
def test_a_frozen_actor_acts_as_before_while_its_critic_learns(name):
    small = SMALL["ppo"] if name == "ppo" else f"algo={name} {REPLAY}"
    small += " algo.embedding_size=8 algo.policy_checkpoints=false" if name == "td7" else ""
    line = f"{small} env=Pendulum preset=none network=toy_networks:Small network.critic_hidden=[8] total_steps=48"
    train(f"{line} run_dir=first")
    train(f"{line} run_dir=second init_from=first network.freeze=actor")
    seen = np.float32([0.6, 0.8, 2])
    first, second = (rltrain.load(run, trust=True) for run in ("first", "second"))
    assert first.act(seen, deterministic=True) == second.act(seen, deterministic=True)
    assert any("critic" in name for name in changed(weights_of("first"), weights_of("second")))


@pytest.mark.parametrize(
    ("line", "learning"),
    [
        ("algo=ppo network.freeze=[encoder]", {"network.head", "network.value_head"}),
        ("algo=ppo network.freeze=[critic,hidden]", {"network.head"}),
        ("algo=ppo network.freeze=[actor_*,network.head]", {"network.critic_torso", "network.value_head"}),
        ("algo=dqn network.freeze=[hidden] network.hidden=[4,4]", {"q.layers.2"}),
        ("algo=sac network.freeze=[critic,layers] algo.learn_alpha=false", {"actor.output"}),
    ],
)
def test_parts_and_patterns(line, learning):
    algorithm = Parts(f"env=CartPole {line}").algorithm
    trained = {weight for optimizer in algorithm.optimizers for weight in optimizer.parameters}
    names = [name for name, weight in algorithm.named_parameters() if weight in trained]
    assert {next((start for start in learning if name.startswith(start)), name) for name in names} == learning


@pytest.mark.parametrize(
    ("line", "stands_still"),
    [
        ("env=Pendulum network.freeze=[log_std]", False),
        ("env=Pendulum network.freeze=[encoder]", True),
        (f"env={__name__}:Camera network.freeze=[encoder]", False),
        (f"env={__name__}:Camera network=toy_networks:Bypass network.freeze=[backbone]", False),
        (f"env={__name__}:Camera network=toy_networks:Bypass network.freeze=[joints]", True),
    ],
)
def test_a_new_normaliser_is_fitted_first_and_stops_only_if_it_feeds_a_frozen_layer(line, stands_still, monkeypatch):
    monkeypatch.setattr("rltrain.networks.frozen.OBSERVATIONS_TO_FIT", 20)
    parts = Parts(f"{SMALL['ppo']} preset=none {line}")
    parts.iterate(3)
    assert parts.algorithm.normalize_observation.by_name["vector"].count == (32 if stands_still else 48)


def test_a_run_with_a_whole_optimiser_frozen_resumes_exactly(capsys):
    assert_resumes_exactly(f"{SMALL['sac']} env=Pendulum {BACKBONE} network.freeze=[critic,backbone]", capsys)


@pytest.mark.parametrize(
    ("entries", "message"),
    [("[encodr]", "no weight belongs to encodr. Did you mean encoder"), ("[actor,critic]", "no weight to learn")],
)
def test_entries_that_cannot_work_are_refused(entries, message):
    with pytest.raises(InputError, match=message):
        Parts(f"algo=ppo env=CartPole network.freeze={entries}")
