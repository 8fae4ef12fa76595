"""Every kind of observation and action."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from harness import SMALL, train
from toy_envs import SPACES, Strict

import rltrain
from rltrain.engine.transfers import to_device
from rltrain.networks.inputs import Inputs, ObservationNormalizer
from rltrain.spaces.actions import ContinuousPart
from rltrain.spaces.agents import Spaces
from rltrain.spaces.kinds import choose_kinds
from rltrain.spaces.serialization import spaces_from_json, spaces_to_json


def encode(space, observation):
    """What an encoder reads."""
    described = Spaces(
        "single", ("agent_0",), (space,), (spaces.Discrete(2),), kinds=(choose_kinds(space, None, "auto", False),)
    )
    out = described.blank(1)
    described.write([observation], [{}], out, 0)
    inputs, batch = Inputs(described, ObservationNormalizer(described, None)), to_device(out, torch.device("cpu"))
    found = {name: inputs.vector(batch) if name == "vector" else inputs.image(batch, name)[0] for name in inputs.shapes}
    return {name: tensor[0, 0].numpy() for name, tensor in found.items()}


@pytest.mark.parametrize("algo", ["a2c", "ppo", "sil", "dqn", "rainbow", "sac"])
def test_an_offset_discrete_space_is_used_exactly(algo, monkeypatch):
    monkeypatch.setattr(Strict, "seen", set())
    result = train(f"{SMALL[algo]} env=toy_envs:Strict env.backend=sync total_steps=64")
    assert Strict.seen == {(-1,), (0,), (1,)}
    assert {rltrain.load(result["run_dir"]).act(seen) for seen in (-1, 0, 1)} <= {-1, 0, 1}
    assert encode(SPACES["offset"](), -1)["vector"].tolist() == [1, 0, 0]


def test_actions_are_scaled_to_their_bounds():
    action = ContinuousPart(SPACES["box"]()).decode(np.zeros(2, np.float32))
    assert action.tolist() == [0.5, 20] and action.dtype == np.float64
    assert ContinuousPart(SPACES["unbounded"]()).decode(np.array([7.0, 7.0])).tolist() == [1, 7]


@pytest.mark.parametrize(
    ("algo", "observation", "action", "network"),
    [
        ("ppo", "nested", "multi", "auto"),
        ("ppo", "hwc", "box", "impala_cnn"),
        ("a2c", "chw", "binary", "auto"),
        ("a2c", "matrix", "matrix", "mlp"),
        ("ppo", "hwc", "unbounded", "lstm"),
        ("sil", "nested", "box", "auto"),
        ("rainbow", "nested", "offset", "auto"),
        ("sac", "hwc", "box", "nature_cnn"),
        ("td3", "nested", "box", "auto"),
        ("ddpg", "multi", "box", "auto"),
    ],
)
def test_every_space_trains_and_gets_only_its_own_actions(algo, observation, action, network):
    kwargs = f"env.kwargs.observation={observation} env.kwargs.action={action}"
    result = train(f"{SMALL[algo]} network={network} env=toy_envs:Strict {kwargs} env.backend=sync total_steps=32")
    assert SPACES[action]().contains(rltrain.load(result["run_dir"]).act(SPACES[observation]().sample()))


def test_blackjack_is_45_one_hot_inputs():
    vector = encode(gym.make("Blackjack-v1").observation_space, (20, 10, 1))["vector"]
    assert len(vector) == 45 and np.flatnonzero(vector).tolist() == [20, 42, 44]


def test_key_order_and_channel_order_do_not_matter():
    box, picture = spaces.Box(0, 9, (1,)), np.random.default_rng(0).integers(256, size=(20, 18, 3), dtype=np.uint8)
    for order in ("ab", "ba"):
        space = spaces.Dict([("outer", spaces.Dict([(key, box) for key in order]))])
        assert encode(space, {"outer": {key: [ord(key) - 96] for key in order}})["vector"].tolist() == [1, 2]
    for image in (picture, picture.transpose(2, 0, 1)):
        found = encode(spaces.Box(0, 255, image.shape, np.uint8), image)["image0"]
        assert np.array_equal(found, picture.transpose(2, 0, 1))


@pytest.mark.parametrize("seed", range(20))
def test_nested_spaces_go_there_and_back(seed):
    generator = np.random.default_rng(seed)

    def draw(depth):
        kind, count = generator.integers(3) if depth else 0, generator.integers(1, 4)
        if kind == 0:
            return SPACES[generator.choice(["offset", "multi", "binary", "box", "matrix"])]()
        parts = [draw(depth - 1) for _ in range(count)]
        return spaces.Tuple(parts) if kind == 1 else spaces.Dict(dict(zip("xyz", parts)))

    space = draw(3)
    space.seed(seed)
    described, sample = Spaces("single", ("agent_0",), (space,), (SPACES["multi"](),)), space.sample()
    assert spaces_from_json(spaces_to_json(described)) == described
    assert np.allclose(encode(space, sample)["vector"], spaces.flatten(space, sample))
