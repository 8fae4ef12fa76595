"""Built-in wrappers and users' own."""

import gymnasium as gym
import numpy as np
import pytest
from harness import Parts, rows, train

from rltrain.envs.wrappers.built_in import sticky_actions


@pytest.mark.parametrize("wrapper", ["normalize_reward={}", "mine={_target_:toy_envs:Doubled,factor:5}"])
def test_logged_returns_are_raw(wrapper):
    train(f"env=toy_envs:Counter wrappers.{wrapper} env.num_envs=1 algo.horizon=3 total_steps=9 log.every=3 run_dir=r")
    assert [row["episode/return"] for row in rows("r")] == [3, 3, 3]


def test_a_users_wrapper_reaches_the_learner():
    parts = Parts("env=toy_envs:Counter wrappers.mine._target_=toy_envs:Doubled wrappers.mine.factor=5")
    assert (parts.collect(2).reward == 5).all()


def test_lost_lives_end_episodes_for_the_learner_alone():
    parts = Parts("env=toy_envs:Lives wrappers.life_loss={} wrappers.clip_reward={} env.num_envs=1")
    rollout = parts.collect(6)
    assert rollout.terminated.flatten().tolist() == [False, True] * 3
    assert rollout.reward.flatten().tolist() == [1, 0] * 3
    assert [(episode.returns, episode.length) for episode in parts.collector.episodes] == [([30], 6)]


def test_a_frame_stack_of_an_env_that_reuses_its_array():
    rollout = Parts("env=toy_envs:Counter env.kwargs.in_place=true wrappers.frame_stack.frames=2").collect(3)
    assert rollout.next_observation["observation"][:, 0, 0].tolist() == [[0, 1], [1, 2], [2, 3]]


def test_the_last_reward_joins_the_observation_and_is_zero_after_a_reset():
    line = "env=toy_envs:Lives wrappers.last_reward={} env.num_envs=1"
    rollout = Parts(line).collect(7)
    assert rollout.observation["observation.last_reward"].flatten().tolist() == [0, 10, 0, 10, 0, 10, 0]
    assert rollout.observation["observation.observation"].flatten().tolist() == [0, 1, 2, 3, 4, 5, 0]
    fields = Parts(f"{line} env=toy_envs:Masked").plan.spaces.fields
    assert set(fields) == {"observation.x", "observation.last_reward", "mask"}


class Echo(gym.Env):
    """Observes the action that it got."""

    observation_space = action_space = gym.spaces.Discrete(1000)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return action, 0.0, False, False, {}


@pytest.mark.parametrize("probability", [None, 0, 0.25, 1])
def test_sticky_actions_draw_one_number_for_each_step_and_none_when_off(probability):
    env = sticky_actions(Echo(), probability)
    env.reset(seed=3)
    generator = np.random.default_rng(3)
    expected = [0]
    for action in range(1, 200):
        expected.append(expected[-1] if probability and generator.random() < probability else action)
    assert [env.step(action)[0] for action in range(200)] == expected
    assert env.np_random.random() == generator.random()
