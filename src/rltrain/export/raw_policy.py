"""A policy from raw observations to env-ready actions, in torch alone, so that all of it can be exported."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym_spaces
from torch import Tensor, nn
from torch.nn import functional as F

from rltrain.algorithms.base import Algorithm
from rltrain.maths.distributions import one_hot
from rltrain.maths.trees import Tensors
from rltrain.spaces.actions import ContinuousPart, DiscretePart
from rltrain.spaces.observations import MASK_KEY, ObservationPart


def _torch_type(dtype: Any) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


class RawPolicy(nn.Module):
    """With several agents, each one's inputs and outputs start with its name, as in `agent_0.observation`."""

    def __init__(self, algorithm: Algorithm) -> None:
        super().__init__()
        self.algorithm, self.spaces = algorithm, algorithm.spaces
        self.prefixes = [""] if self.spaces.layout == "single" else [f"{agent}." for agent in self.spaces.agents]
        self.blank_state = algorithm.initial_state(1)
        self.state_names = [name for name in self.blank_state if name not in algorithm.training_state]
        self.input_names = list(self.examples(1))
        self.output_names = [f"{prefix}action" for prefix in self.prefixes]
        self.output_names += [f"next_state.{name}" for name in self.state_names]

    def examples(self, batch: int) -> Tensors:
        """A batch of zeros for each input."""
        inputs = {}
        for prefix, observations, actions in zip(self.prefixes, self.spaces.observations, self.spaces.actions):
            for leaf in observations.leaves:
                inputs[prefix + leaf.name] = torch.zeros(batch, *leaf.space.shape, dtype=_torch_type(leaf.space.dtype))
            if self.spaces.masked and isinstance(actions, DiscretePart):
                inputs[prefix + MASK_KEY] = torch.zeros(batch, int(actions.choices.sum()), dtype=torch.int8)
        state = self.algorithm.initial_state(batch)
        return inputs | {f"state.{name}": state[name] for name in self.state_names}

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs, batch = dict(zip(self.input_names, tensors)), tensors[0].shape[0]
        agents = [self._encode(inputs, agent, batch) for agent in range(self.spaces.num_agents)]
        observation = {name: torch.stack([fields[name] for fields in agents], dim=1) for name in agents[0]}
        state = {name: blank.expand(batch, *blank.shape[1:]) for name, blank in self.blank_state.items()}
        state |= {name: inputs[f"state.{name}"] for name in self.state_names}
        action, state = self.algorithm.act(observation, state, None)
        env_action = self.algorithm.env_action(action)
        actions = [
            _decode(env_action[:, agent, : codec.size], codec) for agent, codec in enumerate(self.spaces.actions)
        ]
        return *actions, *(state[name] for name in self.state_names)

    def _encode(self, inputs: Tensors, agent: int, batch: int) -> Tensors:
        spaces, prefix, codec = self.spaces, self.prefixes[agent], self.spaces.observations[agent]
        fields, parts = {}, []
        for leaf in codec.leaves:
            value = inputs[prefix + leaf.name]
            if leaf.axes:
                fields[leaf.field] = (
                    value.float().permute(0, *(axis + 1 for axis in leaf.axes)).reshape(batch, *leaf.image_shape)
                )
            else:
                parts.append(_flatten(value.reshape(batch, -1), leaf))
        if "vector" in spaces.fields:
            padding = torch.zeros(batch, spaces.fields["vector"][0][0] - codec.size)
            fields["vector"] = torch.cat([*parts, padding] if padding.shape[1] else parts, dim=1)
        if "state" in spaces.fields:  # read by the critic alone
            fields["state"] = torch.zeros(batch, spaces.state_size)
        if "mask" in spaces.fields:
            fields["mask"] = self._mask(inputs.get(prefix + MASK_KEY), agent, batch)
        return fields

    def _mask(self, flat: Tensor | None, agent: int, batch: int) -> Tensor:
        usable, codec = torch.from_numpy(self.spaces.usable_actions[agent]), self.spaces.actions[agent]
        if flat is None or not isinstance(codec, DiscretePart):
            return usable.expand(batch, *usable.shape)
        rows = [
            F.pad(part, (0, usable.shape[1] - part.shape[1])) for part in flat.float().split(codec.choices.tolist(), 1)
        ]
        given = F.pad(torch.stack(rows, dim=1), (0, 0, 0, len(usable) - len(rows))).abs()
        return ((given > 0) | (given.sum(-1, keepdim=True) == 0)) & usable


def _flatten(value: Tensor, leaf: ObservationPart) -> Tensor:
    space = leaf.space
    if not isinstance(space, gym_spaces.Discrete | gym_spaces.MultiDiscrete):
        return value.float() * leaf.scale
    sizes = np.ravel(space.n if isinstance(space, gym_spaces.Discrete) else space.nvec).tolist()
    index = value.long() - torch.tensor(np.ravel(space.start).tolist())
    return torch.cat([one_hot(index[:, place], size) for place, size in enumerate(sizes)], dim=1)


def _decode(env_action: Tensor, codec: ContinuousPart | DiscretePart) -> Tensor:
    if isinstance(codec, DiscretePart):
        action = env_action + torch.from_numpy(codec.start)
    else:
        radius, centre, low, high = map(torch.from_numpy, (codec.radius, codec.centre, codec.low, codec.high))
        action = torch.minimum(torch.maximum(env_action.double() * radius + centre, low), high)
        action = action.round() if codec.is_integer else action
    return action.to(_torch_type(codec.space.dtype)).reshape(env_action.shape[0], *(codec.space.shape or ()))
