"""Buffers to fill, and all that they hold."""

import torch

from rltrain.replay.buffer import ReplayBuffer
from rltrain.replay.samplers import NStepSampler
from rltrain.replay.storage import Layout, Storage

CPU = torch.device("cpu")


def everything(replay, gamma=0.5, n_step=1):
    storage = replay.storage
    indices = storage.indices(storage.oldest, storage.written)
    return NStepSampler(storage, gamma, n_step, lambda reward: reward)(indices, torch.ones(len(indices)))


def new_buffer(parts, size, priority_alpha=None):
    return ReplayBuffer(Storage(Layout(parts.plan.spaces, size, parts.plan.num_envs), CPU), priority_alpha)
