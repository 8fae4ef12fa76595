"""Algorithms whose networks are set by hand, and batches for them."""

import torch
from harness import Parts
from torch import tensor

from rltrain.engine.randomness import Random
from rltrain.replay.samplers import Transitions

RANDOM = Random(0, torch.device("cpu"))
CONTINUOUS = "env.kwargs.continuous=true"


def tabular(line):
    """An algorithm whose networks are just their biases."""
    algorithm = Parts(f"env=toy_envs:Counter network.hidden=[] {line}").algorithm
    for name, parameter in algorithm.named_parameters():
        if name != "log_alpha":
            parameter.data.zero_()
    return algorithm


def batch_of(action, reward, discount, weight=None, mask=None):
    observation = {"observation": torch.zeros(len(reward), 1)}
    next_observation = observation | ({} if mask is None else {"mask": tensor([[mask]] * len(reward))})
    weight = tensor(weight or [1.0] * len(reward))
    return Transitions(observation, tensor(action)[:, None], tensor(reward), tensor(discount), next_observation, weight)


def value_is(parts, slope, offset):
    """With no hidden layers, V is a line in the observation."""
    head = parts.algorithm.network.value_head
    head.weight.data.fill_(slope)
    head.bias.data.fill_(offset)
