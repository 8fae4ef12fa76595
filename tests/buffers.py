"""Buffers to fill, and all that they hold."""

import gymnasium as gym
import numpy as np
import torch

from rltrain.data.replay.buffer import ReplayBuffer
from rltrain.data.replay.samplers import NStepSampler
from rltrain.data.replay.storage import Storage, StorageLayout

CPU = torch.device("cpu")


def everything(replay, gamma=0.5, n_step=1):
    storage = replay.storage
    indices = storage.indices(storage.oldest, storage.written)
    return NStepSampler(storage, gamma, n_step, lambda reward: reward)(indices, torch.ones(len(indices)))


def new_buffer(parts, size, priority_alpha=None):
    return ReplayBuffer(Storage(StorageLayout(parts.plan.spaces, size, parts.plan.num_envs), CPU), priority_alpha)


class TwoScreens(gym.Env):
    """Two agents, each with an image that shows its own count, and a number. Episodes have three steps."""

    observation_space = gym.spaces.Tuple(
        [gym.spaces.Dict(screen=gym.spaces.Box(0, 255, (1, 16, 16), np.uint8), number=gym.spaces.Box(0, 255, (1,)))] * 2
    )
    action_space = gym.spaces.Tuple([gym.spaces.Discrete(5)] * 2)
    count = 0

    def see(self):
        self.count += 1
        shown = (self.count, self.count + 100)
        return tuple({"screen": np.full((1, 16, 16), each, np.uint8), "number": np.float32([each])} for each in shown)

    def reset(self, seed=None, options=None):
        self.steps = 0
        return self.see(), {}

    def step(self, action):
        self.steps += 1
        return self.see(), [float(self.count), -float(self.count)], self.steps == 3, False, {}
