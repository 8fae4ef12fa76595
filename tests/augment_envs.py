"""Tiny tasks with a camera or a symmetry, and functions for algo.augment."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces


class Camera(gym.Env):
    """A noisy picture, beside a vector and a small map."""

    def __init__(self, continuous=False, channels=3):
        picture = spaces.Box(0, 255, (16, 20, channels), np.uint8)
        parts = {"camera": picture, "joints": spaces.Box(-1, 1, (2,)), "map": spaces.Box(0, 3, (5, 5, 1), np.uint8)}
        self.observation_space = spaces.Dict(parts)
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        return self.observation_space.sample()

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe(), {}

    def step(self, action):
        self.age += 1
        return self.observe(), float(np.sum(action)), False, self.age == 5, {}


class OneSided(gym.Env):
    """Pays for the action on the side of its cue. Training shows only the right side, and `side=-1` the left."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, continuous=False, side=1, least=0.5):
        self.action_space = spaces.Box(10, 30, (1,)) if continuous else spaces.Discrete(2, start=3)
        self.middle = 20 if continuous else 3.5
        self.side = side
        self.least = least

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([self.side * self.np_random.uniform(self.least, 1)]), {}

    def step(self, action):
        return np.zeros(1, np.float32), float((np.sum(action) - self.middle) * self.side > 0), True, False, {}


def right(observation):
    return 4


def other_side(observation, action):
    return -observation, (40 if action.is_floating_point() else 7) - action


def same_action(observation, action):
    return -observation, action


def negated(observation, action):
    return -observation, -action if action.is_floating_point() else 1 - action


def turns(observation, action):
    """Two copies, for three actions that stand in a circle."""
    return [(observation, (action + step) % 3) for step in (1, 2)]


def stacked(observation, action):
    return torch.cat([observation, -observation]), torch.cat([action, 1 - action])


def collapses(observation, action):
    return observation, action * 0


def through_numpy(observation, action):
    return -observation.numpy(), action
