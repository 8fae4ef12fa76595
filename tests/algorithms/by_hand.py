"""Algorithms whose networks are set by hand, and batches for them."""

import math
from functools import cache

import torch
from gymnasium.spaces import Box, Discrete
from harness import Parts, settings
from torch import tensor

from rltrain.algorithms.on_policy.base import Samples
from rltrain.data.replay.samplers import Transitions
from rltrain.data.rollout import Rollout
from rltrain.learner.build import build_algorithm
from rltrain.runtime.randomness import Random
from rltrain.runtime.ranks import Ranks
from rltrain.spaces.agents import Spaces

CPU = torch.device("cpu")
RANDOM = Random(0, CPU)
CONTINUOUS = "env.kwargs.continuous=true"
TWO = Discrete(2)
LINE = Box(-1, 1, (1,))
PLANE = Box(-1, 1, (2,))
# Of a standard normal: −log p(0), and the entropy.
HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
NORMAL_ENTROPY = HALF_LOG_2PI + 0.5


@cache
def _defaults(algo):
    return settings(f"algo={algo} preset=plain network=mlp network.hidden=[] network.activation=relu env.num_envs=1")


def settings_of(algo, **keys):
    return _defaults(algo).changed({f"algo.{key}": value for key, value in keys.items()})


def spaces_of(action=TWO, agents=1):
    """Each agent sees one number."""
    return Spaces("named" if agents > 1 else "single", tuple(range(agents)), (LINE,) * agents, (action,) * agents)


def linear(algo, action=TWO, agents=1, **keys):
    """An algorithm with no env, whose networks are one layer of zeros."""
    run = settings_of(algo, **keys)
    # Only replay has to be built. Without `training`, a dataset is not asked for.
    algorithm = build_algorithm(run, spaces_of(action, agents), CPU, Ranks(), run.algorithm().learns_from_replay)
    for optimizer in algorithm.optimizers:
        optimizer.allocate()
    return _zeroed(algorithm)


def tabular(line):
    """The same from a command line, on the env Counter."""
    return _zeroed(Parts(f"env=toy_envs:Counter network.hidden=[] {line}").algorithm)


def _zeroed(algorithm):
    for name, parameter in algorithm.named_parameters():
        if name != "log_alpha" and ".norms." not in name:
            parameter.data.zero_()
    return algorithm


def set_layer(layer, weight=None, bias=None):
    """Each is a nested list, or a number for all entries."""
    for parameter, values in ((layer.weight, weight), (layer.bias, bias)):
        if values is not None:
            parameter.data[:] = torch.as_tensor(values)


def log(*values):
    return [math.log(value) for value in values]


def entropy_of(*probabilities):
    return -sum(each * math.log(each) for each in probabilities)


def seen(*values):
    """[batch, 1]"""
    return {"observation": tensor(values).float()[:, None]}


def batch_of(action, reward, discount, weight=None, mask=None, state=None, next_state=None):
    zeros = [0] * len(reward)
    next_observation = seen(*next_state or zeros) | ({} if mask is None else {"mask": tensor([[mask]] * len(reward))})
    weight = tensor(weight or [1.0] * len(reward))
    action = tensor(action).view(len(reward), -1)
    return Transitions(seen(*state or zeros), action, tensor(reward), tensor(discount), next_observation, weight)


def samples_of(state, action, policy=None, agents=1, **columns):
    """One step of each env. Lists run over the envs, and within each over the agents."""
    shape = (1, len(state) // agents, agents)
    observation = {"observation": tensor(state).float().view(*shape, 1)}
    zeros = dict.fromkeys(("log_prob", "value", "advantage", "target"), torch.zeros(shape))
    given = {name: tensor(values).float().view(shape) for name, values in columns.items()}
    columns = zeros | {"weight": torch.ones(shape)} | given
    return Samples(
        observation, {}, tensor(action).view(*shape, -1), torch.zeros(shape).bool(), policy=policy, **columns
    )


def rollout_of(observation, action, reward, next_observation=None, terminated=None, truncated=None):
    """Tensors are [steps, envs, agents, ...]."""
    never = torch.zeros_like(reward).bool()
    terminated, truncated = (never if flags is None else flags for flags in (terminated, truncated))
    bootstraps = truncated.any(-1)
    bootstraps[-1] = True
    indices = bootstraps.nonzero(as_tuple=True)
    outcome = reward, terminated, truncated, next_observation or observation
    return Rollout(observation, action, *outcome, {}, {}, indices, valid=observation.get("alive"))


def numbers(outputs):
    """The logged ones, averaged as a gradient step averages them."""
    return {tag: value.mean().item() for tag, value in outputs.items() if "/" in tag}


def gradient(loss, parameter):
    (found,) = torch.autograd.grad(loss.sum(), parameter, retain_graph=True, materialize_grads=True)
    return found.flatten().tolist()


def value_is(parts, slope, offset):
    """With no hidden layers, V is a line in the observation."""
    set_layer(parts.algorithm.network.value_head, slope, offset)
