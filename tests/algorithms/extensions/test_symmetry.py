"""algo.augment=module:function, and the mirror loss."""

import math
import sys
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from augment_envs import OneSided
from by_hand import CONTINUOUS, gradient, samples_of, set_layer, tabular
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from harness import QUICK, SMALL, Parts, assert_resumes_exactly, slow, train
from pytest import approx
from recipes import LEARNING, SMALL as SMALL_KEYS, demonstrate, keys

import rltrain
from rltrain.algorithms.extensions.symmetry import Symmetry
from rltrain.maths.distributions import Categorical, Gaussian
from rltrain.maths.trees import tree_map
from rltrain.spaces.agents import Spaces

NEGATED = "algo.augment=augment_envs:negated"


def test_the_function_sees_and_gives_values_in_the_envs_own_form(monkeypatch):
    camera = Box(0, 255, (2, 16, 18, 3), np.uint8)
    observation_space = Dict(camera=camera, rest=Tuple([Discrete(3, start=-1), Box(-9, 9, (2, 3)), MultiBinary(2)]))
    action_space = Dict(gears=MultiDiscrete([3, 3], start=[1, 1]), push=Box(0, 10, (2,)))
    spaces = Spaces("single", (0,), (observation_space,), (action_space,), kinds=({"observation.camera": "image"},))
    observation_space.seed(0)

    def stored(observation, action):
        fields, row = spaces.blank(1), np.zeros((1, 1, 4), np.float32)
        spaces.write([observation], [{}], fields, 0)
        spaces.actions[0].encode(action, row[0, 0])
        return {name: torch.tensor(values) for name, values in fields.items()}, torch.tensor(row)

    def mirror(observation, action):
        side, table, flags = observation["rest"]
        table[:, 0] *= -1  # in place, which must not reach the original
        new_action = {"gears": action["gears"].flip(1), "push": 10 - action["push"]}
        return {"camera": observation["camera"].flip(3), "rest": (-side, table, flags.flip(1))}, new_action

    monkeypatch.setitem(sys.modules, "mine", SimpleNamespace(mirror=mirror))
    picture, table = observation_space.sample()["camera"], np.float32([[1, 2, 3], [4, 5, 6]])
    original = {"camera": picture, "rest": (1, table, np.int8([1, 0]))}, {"gears": [1, 3], "push": np.array([1, 12])}
    mirrored = {"camera": picture[:, :, ::-1], "rest": (-1, table * [[-1], [1]], np.int8([0, 1]))}
    given = stored(*original)
    (found,) = Symmetry("mine:mirror", spaces)(*given)
    torch.testing.assert_close(found, stored(mirrored, {"gears": [3, 1], "push": np.array([9, -2])}))
    torch.testing.assert_close(given, stored(*original))


def test_an_action_mask_follows_its_actions():
    spaces = Spaces("single", (0,), (Box(-1, 1, (1,)),), (Discrete(3),), masked=True)
    observation = {"observation": torch.zeros(1, 1), "mask": torch.tensor([[[True, False, False]]])}
    copies = Symmetry("augment_envs:turns", spaces)(observation, torch.tensor([[0]]))
    assert [(seen["mask"].flatten().tolist(), action.item()) for seen, action in copies] == [
        ([False, True, False], 1),
        ([False, False, True], 2),
    ]


def test_a_copy_reuses_its_originals_columns_and_has_no_share_in_entropy_or_kl():
    ppo = tabular(f"algo=ppo preset=plain {NEGATED} algo.clip_range=10")
    set_layer(ppo.network.head.logits, [[0], [math.log(3)]], [0, math.log(3)])  # π(1|1) = 0.9, and π(1|−1) = 0.5
    old = Categorical(torch.tensor([0.1, 0.9]).log().expand(1, 2, 1, 1, 2))
    samples = samples_of([1, 1], [1, 0], old, log_prob=[math.log(0.9), math.log(0.1)], advantage=[7, 3], target=[1, 2])
    batch, _ = ppo.evaluate_minibatch(samples, torch.arange(2))
    assert batch.action.flatten().tolist() == [1, 0, 0, 1] and batch.target.flatten().tolist() == [1, 2, 1, 2]
    _, logs = ppo.loss(samples, torch.arange(2))
    assert logs["loss/actor"].item() == approx(-(1 - 1 + 0.5 / 0.9 - 0.5 / 0.1) / 4)
    assert logs["train/entropy"].item() == approx(-0.1 * math.log(0.1) - 0.9 * math.log(0.9))
    assert logs["train/kl"].item() == approx(0, abs=1e-6)


def test_the_mirror_loss_of_a_biased_mean_is_1_and_only_the_copy_passes_a_gradient():
    a2c = tabular(f"algo=a2c preset=plain {CONTINUOUS} algo.augment=augment_envs:negated algo.mirror_coef=3")
    set_layer(a2c.network.head.mean, 1, 0.5)
    old = Gaussian(torch.zeros(1, 2, 1, 1), torch.zeros(1, 2, 1, 1))
    loss, logs = a2c.loss(samples_of([0.25, -2], [0.0, 0.0], old), torch.arange(2))
    assert logs["loss/mirror"].item() == approx(1) and loss.item() == approx(3)
    assert gradient(logs["loss/mirror"], a2c.network.head.mean.bias) == approx([2])


def test_the_mirror_loss_of_a_discrete_actor_compares_probabilities():
    sac = tabular(f"algo=sac preset=plain {NEGATED} algo.mirror_coef=1")
    set_layer(sac.actor.output, [[0], [math.log(3)]], [0, math.log(3)])
    _, logs = sac.actor_loss({"observation": torch.tensor([[1.0], [-1.0]])}, None)
    assert logs["loss/mirror"].item() == approx((0.5 - 0.9) ** 2)


def test_raw_observations_are_mirrored_and_priorities_are_those_of_the_originals():
    parts = Parts(f"{SMALL['dqn']} env=toy_envs:Counter {NEGATED} algo.prioritized=true algo.n_step=1")
    parts.iterate(8)
    batch = parts.algorithm.gather(torch.arange(3), torch.ones(3))
    both = parts.algorithm.extensions.transform_batch(batch)
    assert both.observation["observation"].flatten().tolist() == [0, 1, 2, 0, -1, -2]
    assert both.next_observation["observation"].flatten().tolist() == [1, 2, 3, -1, -2, -3]
    assert torch.equal(tree_map(lambda tensor: tensor[3:], both).discount, batch.discount)


@pytest.mark.parametrize("name", ["ppo", "dqn", "bc"])
def test_the_normaliser_tells_a_constant_input_from_its_mirror_image(name):
    demonstrate(name, OneSided(least=1), lambda *_: 4, episodes=20)
    line = f"{keys(name, SMALL_KEYS)} env=augment_envs:OneSided env.kwargs.least=1 +wrappers.normalize_observation={{}}"
    parts = Parts(f"{line} algo.augment=augment_envs:other_side")
    parts.iterate(2)
    normalised = parts.algorithm.normalize_observation(torch.tensor([[1.0], [-1.0]]), "vector")
    assert normalised.flatten().tolist() == approx([1, -1])


def test_a_teachers_labels_are_mirrored_too():
    line = "algo=distill env=augment_envs:OneSided algo.teacher=augment_envs:right eval.kwargs.side=-1 algo.lr=0.01"
    line += " algo.horizon=8 env.num_envs=2 total_steps=320 eval.deterministic=true"
    assert train(f"{line} algo.augment=augment_envs:other_side")["eval_return"] == 1


DISCRETE = ["ppo", "dqn", "bc", *map(slow, ["a2c", "pqn", "qrdqn", "iql"])]


@pytest.mark.parametrize("name", [*DISCRETE, "td3", *map(slow, ["sac", "tqc", "crossq", "td7"])])
def test_any_algorithm_learns_the_side_that_it_never_saw(name):
    continuous = name in ("td3", "sac", "tqc", "crossq", "td7")
    demonstrate(name, OneSided(), lambda *_: 4, episodes=20)
    line = f"{keys(name, LEARNING)} env=augment_envs:OneSided env.kwargs.continuous={continuous} eval.kwargs.side=-1"
    line += " network.hidden=[16] network.activation=relu total_steps=600 eval.episodes=8 eval.deterministic=true"
    line += " algo.mirror_coef=0.1" * (name not in ("dqn", "qrdqn", "pqn"))
    assert train(f"{line} algo.augment=augment_envs:other_side")["eval_return"] == 1
    # This function says that the left side pays for the same action as the right side, which is wrong.
    assert train(f"{line} algo.augment=augment_envs:same_action")["eval_return"] == 0


@pytest.mark.parametrize("name", ["ppo", slow("sac"), slow("pqn")])
def test_it_stays_compiled(name, only_tracing):
    def learned(compiles):
        line = f"{keys(name, SMALL_KEYS)} env=CartPole network.hidden=[8] {NEGATED} algo.optimizer_eps=1e-4"
        parts = Parts(f"{line} algo.mirror_coef={int(name != 'pqn')} compile={compiles}")
        parts.iterate(4)
        parts.algorithm.context.compiler.check_guards()
        assert parts.algorithm.context.compiler.failure is None
        return parts.weights()

    torch.testing.assert_close(learned(True), learned(False), atol=2e-5, rtol=1e-3)


def test_it_resumes_exactly_and_only_training_needs_the_function(capsys, cli, monkeypatch, tmp_path):
    assert_resumes_exactly(f"{SMALL['ppo']} env=CartPole {NEGATED} algo.mirror_coef=1", capsys)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "stranger"))
    monkeypatch.delattr("augment_envs.negated")
    assert rltrain.load("whole").act(gym.make("CartPole-v1").reset(seed=0)[0]) in (0, 1)
    assert cli("eval whole episodes=1").code == 0
    result = cli("resume whole total_steps=200")
    assert result.code == 2 and "augment_envs:negated" in result.err and "trust=true" in result.err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"algo=ppo env=CartPole {NEGATED} network=gru", "cannot transform a hidden state"),
        (f"algo=dqn env=CartPole {NEGATED} algo.mirror_coef=1", "dqn has none"),
        (f"algo=ppo env=simple_spread algo.critic=state {NEGATED}", "global state"),
        ("algo=ppo env=CartPole algo.augment=augment_envs:stacked", "should be a tensor [2, 4], and is [4, 4]"),
        ("algo=ppo env=CartPole algo.augment=augment_envs:through_numpy", "and is a ndarray"),
        ("algo=ppo env=toy_envs:Masked algo.augment=augment_envs:collapses", "should only be reordered"),
        ("algo=ppo env=CartPole algo.augment=augment_envs:negate", "Did you mean negated"),
    ],
)
def test_what_cannot_be_transformed_is_refused(line, message, cli):
    result = cli(f"{QUICK} {line}")
    assert result.code == 2 and message in result.err
