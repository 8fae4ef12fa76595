"""Every kind of observation and action."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from harness import SMALL, train
from toy_envs import SPACES, Strict

import rltrain
from rltrain.envs.batched.fields import BatchCodec
from rltrain.envs.building.description import probe_spaces
from rltrain.envs.factory import EnvFactory
from rltrain.errors import InputError
from rltrain.networks.inputs import Inputs, ObservationNormalizer
from rltrain.runs.migrations.upgrade import Stored, upgrade
from rltrain.runtime.transfers import to_device
from rltrain.spaces.actions import ContinuousPart, with_bound
from rltrain.spaces.agents import Spaces
from rltrain.spaces.kinds import choose_kinds
from rltrain.spaces.serialization import spaces_from_json, spaces_to_json


def encode(space, observation):
    """What an encoder reads."""
    described = Spaces("single", ("agent_0",), (space,), (spaces.Discrete(2),))
    described = replace(described, kinds=choose_kinds(described, [], "auto", False))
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


@pytest.mark.parametrize("unit", [1, 1000])
def test_an_action_with_one_bound_is_scaled_in_any_units(unit):
    low, high = np.array([3, -3, -np.inf, -np.inf, 0]) * unit, np.array([np.inf, np.inf, 3, -3, 2]) * unit
    described = Spaces("single", ("agent_0",), (SPACES["box"](),), (spaces.Box(low, high, dtype=np.float64),))
    (part,) = described.actions[0].parts
    # The distance from the bound is 3 (exp(±u / 3) - 0.0498). The last dimension has both bounds.
    for action, expected in (
        (0, [5.8506, -0.1494, 0.1494, -5.8506, 1]),
        (np.log(8), [8.8506, 2.8506, 1.6494, -4.3506, 2]),
        (-12, [3, -3, -160.645, -166.645, 0]),
    ):
        row = np.full(5, action, np.float32)
        assert part.decode(row) / unit == pytest.approx(expected, abs=1e-3)
        assert BatchCodec(described, 1, None).action(torch.tensor(row[None]))[0] == pytest.approx(part.decode(row))
    assert part.encode(part.decode(np.full(5, 0.5))) == pytest.approx(0.5)
    assert described.action_limits[:, 0, 1:3].ravel() == pytest.approx([-9, -np.inf, np.inf, 9])


@pytest.mark.parametrize("low", [0, 1e-6])
def test_an_action_that_must_only_be_positive_starts_near_1_and_stays_finite(low):
    part = ContinuousPart(spaces.Box(low, np.finfo(np.float32).max, (2,)))
    assert part.decode(np.array([0, 999])) == pytest.approx([0.95, np.exp(20)], rel=0.01)


class Brake(gym.Env):
    """Its action is at most `most`, and is best at 1.3 times that."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, most):
        self.action_space, self.best = spaces.Box(-np.inf, most, (1,)), 1.3 * most

    def reset(self, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), -abs(float(action[0]) - self.best), True, False, {}


@pytest.mark.slow
def test_an_optimal_action_near_its_one_bound_is_learned_and_exported(cli):
    train(f"env={__name__}:Brake env.kwargs.most=-400 total_steps=12000 run_dir=r")
    seen = np.ones(1, np.float32)
    assert (action := rltrain.load("r").act(seen)) == pytest.approx(-520, abs=20)
    assert cli("export r").code == 0
    (exported,) = onnxruntime.InferenceSession("r/policy.onnx").run(["action"], {"observation": seen[None]})
    assert exported[0] == pytest.approx(action, rel=1e-5)


def test_a_bound_that_leaves_an_action_no_room_is_refused():
    with pytest.raises(InputError, match="leaves no room for an action whose own bound is 3"):
        with_bound(spaces.Box(3, np.inf, (1,)), 1)


def test_a_bound_that_only_means_positive_sets_no_unit():
    part = ContinuousPart(spaces.Box(1e-3, np.inf, (1,)))
    assert part.decode(np.zeros(1)) == pytest.approx(0.001 + 1 - 0.0498, abs=1e-4)


def test_an_earlier_run_passes_an_action_with_one_bound_as_it_did():
    factory = EnvFactory("toy_envs:Strict", {"action": "unbounded"})
    plain = spaces_to_json(probe_spaces(factory))
    plain["action_spaces"][0] |= {"low": 3.0, "high": np.inf}
    del plain["scales_one_sided"]
    config = {"eval": {"deterministic": True}}
    upgrade(Stored(config, {"spaces": plain, "weights": {}, "steps": 0, "config": config}), 2)
    stored = spaces_from_json(plain)
    assert stored.actions[0].decode(np.array([0.0, 4.0])).tolist() == [3, 4]
    assert not probe_spaces(replace(factory, stored_spaces=stored)).scales_one_sided
    assert "was linear in training, and is logarithmic" in replace(stored, scales_one_sided=True).misfit(stored)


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
def test_nested_spaces_survive_a_round_trip(seed):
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
