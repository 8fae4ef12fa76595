"""Tasks on which a normaliser or a loss that is not linear teaches the wrong policy."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from harness import Parts, rows, slow, train
from metamorphic_envs import GOAL, Drift
from recipes import write_dataset

import rltrain
from rltrain.export.raw_policy import RawPolicy
from rltrain.maths.returns import rescale_value

HERE = f"env={__name__}:"


class Lottery(gym.Env):
    """After `wait` steps, action 0 pays 3. Action 1 pays 30 one time in five, which is 6 on average."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, wait=0):
        self.wait = wait

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.wait
        return np.float32([self.left == 0]), {}

    def step(self, action):
        self.left -= 1
        pay = 30.0 * (self.np_random.random() < 0.2) if action else 3.0
        return np.float32([self.left == 0]), pay * (self.left < 0), self.left < 0, False, {}


class Copy(gym.Env):
    """Copy the first input. The other two never change."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = np.float32([self.np_random.uniform(-1, 1), 0, 293.15])
        return self.seen, {}

    def step(self, action):
        return self.seen, -abs(float(action[0] - self.seen[0])), True, False, {}


@pytest.mark.parametrize(
    "line",
    [
        "algo=dqn total_steps=2000 algo.lr=0.01",
        slow("algo=c51 total_steps=3000"),
        slow("algo=qrdqn total_steps=3000 algo.value_rescaling=true"),
        slow("algo=pqn total_steps=3e4 algo.lr=0.01 env.kwargs.wait=5"),
        slow("algo=a2c total_steps=5e4 env.kwargs.wait=40"),
        slow("algo=ppo total_steps=6e4 env.kwargs.wait=100"),
    ],
)
def test_the_risky_action_with_the_higher_mean_is_learned(line):
    train(f"{line} {HERE}Lottery network.hidden=[16] run_dir=r")
    assert rltrain.load("r").act(np.float32([1]), deterministic=True) == 1


def test_rescaled_quantiles_are_averaged_as_returns():
    qrdqn = Parts(f"algo=qrdqn {HERE}Lottery algo.value_rescaling=true algo.quantiles=5 network.hidden=[4]").algorithm
    quantiles = rescale_value(torch.tensor([[3.0, 3, 3, 3, 3], [0, 0, 0, 0, 30]]))
    assert qrdqn.expectation(quantiles).tolist() == pytest.approx(rescale_value(torch.tensor([3.0, 6])).tolist(), 1e-4)


@pytest.mark.parametrize("algo", ["ppo", "td3"])
def test_an_input_that_never_varied_has_no_effect(algo):
    train(f"algo={algo} {HERE}Copy network.hidden=[8] total_steps=256 run_dir=r")
    policy = rltrain.load("r")
    seen = np.float32([[0.5, 0, 293.15], [0.5, 1e-9, 293.16], [0.5, -40, 0], [-0.5, 0, 293.15]])
    for actions in (policy.act_batch(seen), RawPolicy(policy._algorithm)(torch.tensor(seen))[0]):
        assert actions[0] == actions[1] == actions[2] != actions[3]


def test_atoms_follow_the_returns_in_replay():
    """A step of CartPole pays 1, so an episode that is cut short is worth 1 / (1 − γ)."""
    parts = Parts("algo=c51 env=CartPole preset=none env.max_episode_steps=5 algo.gamma=0.9 network.hidden=[4]")
    parts.iterate(4)
    assert parts.algorithm.atoms[[0, -1]].tolist() == pytest.approx([0, 1.25 * 10])


def test_goal_statistics_cover_the_goals_that_hindsight_uses():
    parts = Parts("algo=dqn env=metamorphic_envs:Drift env.kwargs.goals=true algo.her=true network.hidden=[4]")
    parts.iterate(20)
    normalizer = parts.algorithm.normalize_observation
    seen = parts.collect().observation
    relabelled = seen | {"observation.desired_goal": seen["observation.desired_goal"] + 0.25}
    gap = (normalizer(normalizer.vector(relabelled), "vector") - normalizer(normalizer.vector(seen), "vector"))[
        ..., -2:
    ]
    assert ((gap > 0.3) & (gap < 3)).all()


class FarPrize(Drift):
    """It pays 2,000 at a goal, and the real one is out of reach."""

    def compute_reward(self, achieved, desired, info):
        return 2000.0 * (achieved == desired).all(-1) * (desired != GOAL).any(-1)


@pytest.mark.parametrize("algo", ["dqn", "c51"])
def test_relabelled_rewards_set_the_reward_scale(algo):
    parts = Parts(f"algo={algo} {HERE}FarPrize algo.her=true algo.warmup_steps=16 algo.gamma=0.5 network.hidden=[4]")
    parts.iterate(16)
    if algo == "dqn":
        assert parts.algorithm.normalize_reward(torch.tensor(2000.0)).item() == pytest.approx(10)
    else:
        assert 2000 < parts.algorithm.atoms[-1] <= 1.25 * 2000 / (1 - 0.5)


def test_returns_that_differ_by_rounding_give_iql_no_scale():
    rewards = np.random.default_rng(0).dirichlet(np.ones(7), 20)
    write_dataset("shown", Copy(), [(np.zeros((8, 3), "f"), np.zeros((7, 1), "f"), list(each)) for each in rewards])
    line = f"algo=iql {HERE}Copy algo.demonstrations=shown network.hidden=[4]"
    assert Parts(f"{line} preset=plain").algorithm.reward_scale == pytest.approx(1000 / 0.1)
    train(f"{line} total_steps=100 run_dir=r")
    assert rows("r")[-1]["loss/critic"] < 10


class Windfall(Copy):
    """Its first episode pays more than any policy can earn."""

    def __init__(self, windfall):
        self.windfall = windfall

    def step(self, action):
        seen, reward, *rest = super().step(action)
        reward, self.windfall = reward + self.windfall, 0
        return seen, reward, *rest


def test_one_lucky_episode_does_not_freeze_td7s_policy():
    small = "network.hidden=[16,16] algo.embedding_size=16 algo.batch_size=32 algo.warmup_steps=50 algo.lr=3e-3"
    train(f"algo=td7 {HERE}Windfall env.kwargs.windfall=1 {small} total_steps=400 run_dir=r")
    low, high = rltrain.load("r").act_batch(np.float32([[-0.7, 0, 293.15], [0.7, 0, 293.15]]))
    assert low < -0.3 < 0.3 < high
