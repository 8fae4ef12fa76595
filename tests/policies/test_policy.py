"""A loaded policy, on batches and as a critic."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from harness import SMALL, train
from toy_envs import Leavers

import rltrain
from rltrain.policies.trained import load_trained


def policy_of(line):
    return rltrain.load(train(f"{line} total_steps=32 eval.episodes=0")["run_dir"])


def test_act_batch_equals_act_on_each_row_and_resets_by_row():
    policy = policy_of(f"{SMALL['ppo']} env=Pendulum preset=plain network=gru")
    seen = np.random.default_rng(0).uniform(-1, 1, (3, 2, 3)).astype(np.float32)

    def alone(*observations):
        policy.reset()
        return [policy.act(each) for each in observations][-1]

    expected = np.array([alone(seen[2, 0]), alone(*seen[:, 1])])
    assert not np.allclose(expected[1], alone(seen[2, 1]), atol=1e-6)
    for convert, kind in ((np.array, np.ndarray), (torch.tensor, torch.Tensor), (list, list)):
        policy.reset()
        policy.act_batch(convert(seen[0])), policy.act_batch(convert(seen[1]))
        policy.reset([True, False])
        actions = policy.act_batch(convert(seen[2]))
        assert isinstance(actions, kind) and np.allclose(np.asarray(actions), expected, atol=1e-7)
    with pytest.raises(ValueError, match="remembers 2 envs, and was given 1"):
        policy.act(seen[0, 0])
    with pytest.raises(ValueError, match="For one env, use act"):
        policy.act_batch(seen[0, 0])


def test_a_batch_obeys_masks_and_may_lack_the_critics_keys():
    policy = policy_of(f"{SMALL['ppo']} env=test_policy:Privileged preset=plain")
    batch = {"policy": np.zeros((3, 1), np.float32)}
    assert policy.act_batch(batch, {"action_mask": np.eye(3)}, deterministic=False).tolist() == [5, 6, 7]
    with pytest.raises(ValueError, match=r"the critic reads observation.critic"):
        policy.value({"policy": [0.0]})
    assert policy.value({"policy": [0.0], "critic": [1.0]}) != policy.value({"policy": [0.0], "critic": [-1.0]})


def test_a_team_takes_a_list_and_has_a_value_for_each_agent():
    policy = policy_of(f"{SMALL['mappo']} env=toy_envs:Leavers")
    observation, _ = Leavers().reset(seed=0)
    assert policy.act_batch([observation] * 2) == [policy.act(observation)] * 2
    assert policy.value(observation).keys() == observation.keys()


class Privileged(gym.Env):
    observation_space = gym.spaces.Dict(policy=gym.spaces.Box(-1, 1, (1,)), critic=gym.spaces.Box(-1, 1, (1,)))
    action_space = gym.spaces.Discrete(3, start=5)

    def reset(self, seed=None, options=None):
        return dict.fromkeys(("policy", "critic"), np.zeros(1, np.float32)), {"action_mask": np.ones(3)}

    def step(self, action):
        observation, info = self.reset()
        return observation, 1.0, True, False, info


@pytest.mark.parametrize(
    "line",
    [
        "algo=a2c preset=plain algo.optimizer=adam algo.horizon=6 env.num_envs=1 wrappers.normalize_reward.clip=10",
        "algo=dqn algo.value_rescaling=true algo.target_every=10 algo.updates_per_step=1 {replay}",
        "algo=td3 env.kwargs.continuous=true algo.tau=0.3 {replay}",
    ],
    ids=["a2c", "dqn", "td3"],
)
def test_a_value_is_the_discounted_return_in_the_envs_own_units(line):
    """Three rewards of 1 are left at the start, and one at the last step."""
    line = line.format(replay="algo.warmup_steps=30 algo.batch_size=16 total_steps=300")
    small = "env=toy_envs:Counter algo.gamma=0.5 algo.lr=0.02 algo.lr_schedule=linear network.hidden=[16]"
    policy = rltrain.load(train(f"total_steps=1200 {small} {line}")["run_dir"])
    assert [policy.value([step]) for step in (0, 2)] == pytest.approx([1.75, 1], abs=0.1)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_observation_that_is_not_finite_is_refused(bad):
    train(f"{SMALL['a2c']} env=CartPole total_steps=16 run_dir=r")
    policy = rltrain.load("r")
    observation = np.array([0, bad, 0, 0], "f")
    for ask, given in ((policy.act, observation), (policy.value, observation), (policy.act_batch, observation[None])):
        with pytest.raises(ValueError, match="observation holds a NaN or an infinity"):
            ask(given)
    assert policy.act(np.full(4, 3e38, "f")) in (0, 1)  # these are finite, though their sum is not


def test_a_loaded_policy_acts_exactly_as_its_network_does_and_returns_ordinary_tensors():
    train(f"{SMALL['a2c']} env=Pendulum wrappers.normalize_observation.clip=5 total_steps=64 run_dir=r")
    policy, algorithm = rltrain.load("r"), load_trained("r", "latest", "cpu", False).algorithm
    for observations in torch.randn(2, 5, 3, generator=torch.Generator().manual_seed(0)):
        action = policy.act_batch(observations, deterministic=True)
        expected = algorithm.act({"observation": observations[:, None]}, {}, None)[0][:, 0]
        assert torch.equal(action, 2 * expected) and action.any()  # Pendulum's torque is within ±2
        action.mul_(2)  # an inference tensor would refuse this
