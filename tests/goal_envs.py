"""A goal task whose steps can be played again for any goal, and wrappers that change its reward."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

LENGTH = 8
PLACE = spaces.Box(-np.inf, np.inf, (1,))
READERS = {
    "none": lambda info: 0,
    "key": lambda info: info["toll"]["price"].sum(-1) * ~info["is_busy"],
    "dicts": lambda info: np.array([each.get("rare", 0) for each in np.atleast_1d(info)]).squeeze(),
    "get": lambda info: info.get("rare", 0.5),
    "success": lambda info: info["is_success"] * 1.0,
}


class Belt(gym.Env):
    """Moves one place on at each step. It is at its goal within `radius`, where a factor from its info is waived.

    The factor depends on the step, so no term that is the same for every goal can stand in for it.
    """

    observation_space = spaces.Dict(achieved_goal=PLACE, desired_goal=PLACE)
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, reads="none", dense=False, ends=False, radius=0.5, tells=True, scale=1, goal=None):
        self.reads, self.dense, self.ends, self.radius = reads, dense, ends, radius
        self.tells, self.scale, self.fixed = tells, scale, goal

    def compute_reward(self, achieved, desired, info):
        distance = abs(achieved - desired).sum(-1)
        return (
            3.0 * (distance < self.radius)
            - (distance >= self.radius) * (1 + READERS[self.reads](info))
            - (self.dense * distance / 4)
        )

    def see(self):
        return {"achieved_goal": np.float32([self.place]), "desired_goal": self.goal.copy()}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        self.goal = np.float32([self.fixed or self.np_random.integers(5, 14)])
        return self.see(), {}

    def step(self, action):
        self.place += 1
        is_there = bool(abs(self.place - self.goal[0]) < self.radius)
        info = {"toll": {"price": np.array([self.place, 0.5])}, "is_busy": np.bool_(self.place % 2), "name": "belt"}
        info |= ({"rare": 7} if self.place == 3 else {}) | ({"is_success": is_there} if self.tells else {})
        reward = self.scale * float(self.compute_reward(np.float32([self.place]), self.goal, info))
        return self.see(), reward, self.ends and is_there, self.place == LENGTH, info


class Charged(gym.RewardWrapper):
    def reward(self, reward):
        return reward - 2 * (self.unwrapped.place == 2)


class Weighted(gym.Wrapper):
    """Scales and shifts the reward in `step`, differently at each place, and keeps a list of what it paid."""

    def __init__(self, env):
        super().__init__(env)
        self.paid = []

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.paid.append(reward * 1e-6 * self.unwrapped.place + 3e-6)
        return observation, self.paid[-1], *rest


class Millimetres(gym.ObservationWrapper):
    def __init__(self, env, keys=("achieved_goal", "desired_goal")):
        super().__init__(env)
        self.keys = keys

    def observation(self, observation):
        for key in self.keys:
            observation[key] *= 1000
        return observation


class Shaped(gym.Wrapper):
    def __init__(self, env, by):
        super().__init__(env)
        self.by = by

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        terms = {
            "observation": observation["desired_goal"][0],
            "attribute": self.unwrapped.goal[0],
            "success": info["is_success"],
            "square": reward**2,
        }
        return observation, reward + float(terms[self.by]), terminated, truncated, info


def squashed(env):
    return gym.wrappers.TransformReward(env, np.tanh)


def double(env):
    return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)


def wrapped_belts(num_envs, **kwargs):
    """As `squashed` of twice `Belt`, with Gymnasium's wrappers for batches."""

    class Belts(gym.vector.SyncVectorEnv):
        def compute_reward(self, *arguments):
            return self.envs[0].compute_reward(*arguments)

    envs = Belts([lambda: Belt(**kwargs)] * num_envs, autoreset_mode="SameStep")
    return gym.wrappers.vector.TransformReward(gym.wrappers.vector.TransformReward(envs, lambda r: 2 * r), np.tanh)


class TorchBelts:
    """`Belt` with reads="key", in torch. All of its envs are at the same place."""

    single_action_space = Belt.action_space
    compute_reward = Belt.compute_reward
    reads, dense, radius = "key", False, 0.5

    def __init__(self, num_envs, device):
        self.num_envs = num_envs
        self.place = torch.zeros(num_envs, 1, device=device)

    def see(self):
        return {"achieved_goal": self.place, "desired_goal": torch.full_like(self.place, 6)}

    def reset(self, seed=None):
        return self.see(), {}

    def step(self, action):
        place = self.place = self.place + 1
        final = self.see()
        info = {"toll": {"price": torch.cat([place, 0.5 + 0 * place], 1)}, "is_busy": place[:, 0] % 2 == 1}
        self.place = place % LENGTH
        reward = self.compute_reward(*final.values(), info)
        return self.see(), reward, place[:, 0] < 0, place[:, 0] == LENGTH, info | {"final_obs": final}
