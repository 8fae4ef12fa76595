"""A policy from raw observations to env-ready actions, in torch alone, so that all of it can be exported."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rltrain.algorithms.base import Algorithm
from rltrain.envs.batched.fields import BatchCodec
from rltrain.envs.batched.values import torch_type
from rltrain.export import padded_inputs
from rltrain.maths.distributions import Distribution
from rltrain.maths.trees import Tensors
from rltrain.policies.action_distribution import Normal, action_distribution, in_env_terms
from rltrain.runtime.transfers import to_device
from rltrain.spaces.actions import ActionPart, ActionSlot, DiscretePart
from rltrain.spaces.nested import dotted
from rltrain.spaces.observations import MASK_KEY, ObservationPart
from rltrain.spaces.sets import PaddedPart


class RawPolicy(nn.Module):
    """Wraps an algorithm for export. A team's inputs and outputs start with the agent, as in `agent_0.observation`."""

    def __init__(self, algorithm: Algorithm) -> None:
        super().__init__()
        self.algorithm = algorithm
        self.spaces = algorithm.spaces
        self.prefixes = [""] if self.spaces.layout == "single" else [f"{agent}." for agent in self.spaces.agents]
        self.parts = self.spaces.parts_among(algorithm.context.networks.actor_keys)
        self.blank_state = algorithm.initial_state(1)
        self.state_names = [name for name in self.blank_state if name not in algorithm.training_state]
        self.input_names = list(self.examples(1))
        self.output_names = [
            prefix + dotted("action", part.path)
            for prefix, codec in zip(self.prefixes, self.spaces.actions)
            for part in codec.parts
        ]
        self.output_names += [f"next_state.{name}" for name in self.state_names]
        # The distribution comes last, so that the other outputs have the same places with it and without.
        blank = to_device(self.spaces.blank(1), torch.device("cpu"))
        self.example_distribution = action_distribution(algorithm, blank, self.blank_state)
        self.output_names += self.distribution_outputs(self.example_distribution)

    def distribution_outputs(self, distribution: Distribution | None) -> Tensors:
        outputs: Tensors = {}
        for agent, (prefix, codec) in enumerate(zip(self.prefixes, self.spaces.actions) if distribution else ()):
            assert distribution is not None
            for part, values in zip(codec.parts, in_env_terms(distribution, self.spaces, agent)):
                named = values._asdict() if isinstance(values, Normal) else {"probabilities": values}
                outputs |= {prefix + dotted(name, part.path): tensor for name, tensor in named.items()}
        return outputs

    def examples(self, batch: int) -> Tensors:
        """Return a batch of zeros for each input."""
        inputs: Tensors = {}
        for prefix, parts, codec in zip(self.prefixes, self.parts, self.spaces.actions):
            for part in parts:
                if isinstance(part, PaddedPart):
                    inputs |= {prefix + name: value for name, value in padded_inputs.examples(part, batch).items()}
                    continue
                inputs[prefix + part.name] = torch.zeros(batch, *part.space.shape, dtype=torch_type(part.space.dtype))
            for choices, _ in codec.discrete_parts() if self.spaces.masked else []:
                size = int(choices.choices.sum())
                inputs[prefix + dotted(MASK_KEY, choices.path)] = torch.zeros(batch, size, dtype=torch.int8)
        state = self.algorithm.initial_state(batch)
        return inputs | {f"state.{name}": state[name] for name in self.state_names}

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(self.input_names, tensors))
        batch = tensors[0].shape[0]
        agents = [self._fields(inputs, agent, batch) for agent in range(self.spaces.num_agents)]
        observation = {name: torch.stack([fields[name] for fields in agents], dim=1) for name in agents[0]}
        state = {name: blank.expand(batch, *blank.shape[1:]) for name, blank in self.blank_state.items()}
        state |= {name: inputs[f"state.{name}"] for name in self.state_names}
        distribution = self.distribution_outputs(action_distribution(self.algorithm, observation, state))
        action, state = self.algorithm.act(observation, state, None)
        env_action = self.algorithm.env_action(action)
        decoder = BatchCodec(self.spaces, batch, env_action.device)
        actions = [
            decoder.decode(env_action[:, agent, slot.columns][:, : part.size], part)
            for agent, codec in enumerate(self.spaces.actions)
            for part, slot in zip(codec.parts, codec.slots)
        ]
        return *actions, *(state[name] for name in self.state_names), *distribution.values()

    def _fields(self, inputs: Tensors, agent: int, batch: int) -> Tensors:
        """Build one agent's observation fields, as `Spaces.write` would fill them."""
        spaces = self.spaces
        prefix = self.prefixes[agent]
        # Fields without an input stay zero. Only the critic or other agents read them.
        fields = {
            name: torch.zeros(batch, *shape) for name, (shape, dtype) in spaces.fields.items() if dtype != np.bool_
        }
        for part in self.parts[agent]:
            if isinstance(part, PaddedPart):
                fields[part.field] = padded_inputs.as_field(part, inputs, prefix)
                continue
            value = _arrange(inputs[prefix + part.name], part)
            padding = spaces.fields[part.field].shape[-1] - part.shape[-1]
            fields[part.field] = F.pad(value, (0, padding)) if padding else value
        for action_part, slot in zip(spaces.actions[agent].parts, spaces.action_slots):
            if slot.mask_field in spaces.fields:
                mask = inputs.get(prefix + dotted(MASK_KEY, action_part.path))
                fields[slot.mask_field] = _mask(mask, action_part, slot, agent, batch)
        if picked := spaces.picked_padding:
            present = F.pad(fields[picked.field][:, None, :: picked.width], (0, spaces.other_actions), value=1.0)
            allowed = fields["mask"] & (present != 0)
            fields["mask"] = fields["mask"] & (allowed | (allowed.sum(-1, keepdim=True) == 0))
        return fields


def _arrange(value: Tensor, part: ObservationPart) -> Tensor:
    """Reshape a raw input from [batch, *the space's shape] to [batch, *the part's shape]."""
    if part.is_spatial:
        value = value.float().permute(0, *(axis + 1 for axis in part.axes))
    elif part.kind == "categorical":
        value = value.long() - torch.tensor(np.asarray(part.space.start).tolist())
    return value.float().reshape(value.shape[0], *part.shape)


def _mask(mask: Tensor | None, part: ActionPart, slot: ActionSlot, agent: int, batch: int) -> Tensor:
    """Convert a mask from [batch, all options] to [batch, *the slot's shape]."""
    usable = torch.from_numpy(slot.usable[agent])
    if mask is None or not isinstance(part, DiscretePart):
        return usable.expand(batch, *usable.shape)
    choices = mask.float().split(part.choices.tolist(), 1)
    rows = [F.pad(options, (0, usable.shape[1] - options.shape[1])) for options in choices]
    padded = F.pad(torch.stack(rows, dim=1), (0, 0, 0, len(usable) - len(rows))).abs()
    return ((padded > 0) | (padded.sum(-1, keepdim=True) == 0)) & usable
