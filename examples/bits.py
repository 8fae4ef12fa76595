"""Flip one bit at a time until all match the goal: the task of Andrychowicz et al. 2017, which needs hindsight.

From this folder: rltrain algo=dqn env=bits:Bits preset=goals eval.metric=success_rate
"""

import gymnasium as gym
import numpy as np


class Bits(gym.Env):
    def __init__(self, size=15):
        self.size = size
        self.action_space = gym.spaces.Discrete(size)
        self.observation_space = gym.spaces.Dict(
            {"achieved_goal": gym.spaces.MultiBinary(size), "desired_goal": gym.spaces.MultiBinary(size)}
        )

    def observe(self):
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal.copy()}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, self.size), dtype=np.int8)
        self.steps = 0
        return self.observe(), {}

    def compute_terminated(self, achieved, desired, info):
        """For one goal or a batch, so it compares along the last axis."""
        return np.all(achieved == desired, axis=-1)

    def compute_reward(self, achieved, desired, info):
        return self.compute_terminated(achieved, desired, info) - 1.0

    def step(self, action):
        self.bits[action] ^= 1
        self.steps += 1
        solved = bool(self.compute_terminated(self.bits, self.goal, {}))
        reward = self.compute_reward(self.bits, self.goal, {})
        return self.observe(), reward, solved, self.steps == self.size, {"is_success": solved}
