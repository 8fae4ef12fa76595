"""A car that is to park at a target, and the function that mirrors its world from left to right.

rltrain algo=ppo env=mirror:Parking algo.augment=mirror:left_right total_steps=1e5
"""

import math

import gymnasium as gym
import numpy as np

SECONDS, TIME_LIMIT = 0.2, 50


class Parking(gym.Env):
    """The observation is how far the target is ahead and to the left, its heading's cosine and sine, and the speed."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (5,))
    action_space = gym.spaces.Box(-1, 1, (2,))  # the throttle, and the steering to the left

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.ahead, self.left, self.heading = self.np_random.uniform(-3, 3, 3).tolist()
        self.speed = 0.0
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        throttle, steering = action.tolist()
        self.speed += 0.5 * (2 * throttle - self.speed)
        turn = SECONDS * self.speed * steering
        ahead = self.ahead - SECONDS * self.speed
        self.ahead = ahead * math.cos(turn) + self.left * math.sin(turn)
        self.left = self.left * math.cos(turn) - ahead * math.sin(turn)
        self.heading -= turn
        self.steps += 1
        reward = -math.hypot(self.ahead, self.left) - (1 - math.cos(self.heading)) / 2
        return self.observe(), reward, False, self.steps == TIME_LIMIT, {}

    def observe(self):
        return np.float32([self.ahead, self.left, math.cos(self.heading), math.sin(self.heading), self.speed])


def left_right(observation, action):
    """Mirror a batch of observations [batch, 5] and actions [batch, 2], which are torch tensors."""
    return observation * observation.new_tensor([1, -1, 1, -1, 1]), action * action.new_tensor([1, -1])
