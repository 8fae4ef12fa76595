"""Calls a user's symmetry of the task, such as a mirror image, on observations and actions in the env's own form."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Dict
from torch import Tensor

from rltrain.errors import InputError
from rltrain.maths.trees import Tensors
from rltrain.spaces.actions import ContinuousPart
from rltrain.spaces.agents import Spaces
from rltrain.spaces.nested import assemble, dotted, pick
from rltrain.spaces.observations import MASK_KEY, ObservationPart
from rltrain.spaces.sets import PaddedPart
from rltrain.system.imports import import_object
from rltrain.system.tracebacks import describe_error

_CONTRACT = (
    "It takes batches of observations and actions as torch tensors, "
    "and returns (observation, action) in the same form, or a list of such pairs."
)


def why_no_symmetry(spaces: Spaces) -> str | None:
    """Return why a function of one agent's observation and action cannot transform this env's steps, or None."""
    observation_space, action_space = spaces.observation_spaces[0], spaces.action_spaces[0]
    if any(pair != (observation_space, action_space) for pair in zip(spaces.observation_spaces, spaces.action_spaces)):
        return "is applied to each agent alike, and these agents have different spaces"
    if any(isinstance(entities.part, PaddedPart) for entities in spaces.sets):
        return "takes arrays of a fixed shape, and no Sequence or Graph"
    if spaces.state_size:
        return "cannot transform the env's global state, which this critic reads"
    if spaces.masked and not (spaces.action_size == 1 and not spaces.continuous):
        return "can transform the action mask only of a Discrete action"
    return None


class _Leaf:
    """Converts one array of an observation or action between a batch's flat rows and the env's shape and units."""

    def __init__(self, root: str, part: Any) -> None:
        """`part` is a part of an observation or of an action."""
        self.name = dotted(root, part.path)
        self.path = part.path
        self.shape: tuple[int, ...] = part.space.shape
        is_spatial = isinstance(part, ObservationPart) and part.is_spatial
        self.axes = [0, *(axis + 1 for axis in (part.axes if is_spatial else range(len(self.shape))))]
        self.inverse_axes = np.argsort(self.axes).tolist()
        self.stored_shape = [self.shape[axis - 1] for axis in self.axes[1:]]
        self.origin: Tensor | None = None
        self.unit: Tensor | None = None
        if isinstance(part, ContinuousPart):
            # This scale is linear and never clips, so flips and swaps carry over exactly to an action before its tanh.
            self.origin = torch.tensor(part.centre, dtype=torch.float32).view(self.shape)
            self.unit = torch.tensor(np.where(part.radius > 0, part.radius, 1), dtype=torch.float32).view(self.shape)
        elif not isinstance(part, ObservationPart) or part.kind == "categorical":
            self.origin = torch.tensor(getattr(part.space, "start", 0), dtype=torch.int64)

    def to_env(self, stored: Tensor, rows: int) -> Tensor:
        """Return a new tensor [rows, *shape], which the user's function is free to change in place."""
        values = stored.reshape(rows, *self.stored_shape).permute(self.inverse_axes)
        if self.origin is None:
            return values.clone()
        return self.origin + (values.long() if self.unit is None else values * self.unit)

    def from_env(self, nested: Any, like: Tensor, rows: int) -> Tensor:
        """Return this leaf of what the user's function gave, stored as `like` is."""
        values = pick(nested, self.path)
        if not isinstance(values, Tensor) or values.shape != (rows, *self.shape):
            found = list(values.shape) if isinstance(values, Tensor) else f"a {type(values).__name__}"
            raise ValueError(f"{self.name} should be a tensor {[rows, *self.shape]}, and is {found}")
        values = values if self.origin is None else values - self.origin
        values = values if self.unit is None else values / self.unit
        return values.permute(self.axes).reshape(like.shape).to(like.dtype)


class Symmetry:
    """Returns the transformed copies of a batch's observations and actions, which may have any leading axes."""

    def __init__(self, target: str, spaces: Spaces) -> None:
        self.function: Callable[[Any, Any], Any] = import_object(target)
        space = spaces.observation_spaces[0]
        if isinstance(space, Dict):
            space = Dict({key: part for key, part in space.items() if key != MASK_KEY})
        self.observation_space = space
        self.action_space = spaces.action_spaces[0]
        self.observation_leaves = {part.field: _Leaf("observation", part) for part in spaces.observations[0]}
        codec = spaces.actions[0]
        self.action_leaves = [(_Leaf("action", part), slot.columns) for part, slot in zip(codec.parts, codec.slots)]
        self.any_action = torch.tensor(np.zeros(spaces.action_size, spaces.action_field.dtype))
        # For each copy, these are the original's options that turn into options 0, 1 and so on.
        self.mask_sources: list[Tensor] = []
        try:
            self.count = self._try_out(spaces)
        except Exception as error:
            raise InputError(
                f"algo.augment={target} does not fit. {_CONTRACT} It raised{describe_error(error)}"
            ) from error

    def _try_out(self, spaces: Spaces) -> int:
        """Call the function once, and return the number of copies. Find out how it reorders a masked action."""
        rows = spaces.action_width if spaces.masked else 2
        observation = {
            name: torch.tensor(np.zeros((rows, *shape), dtype)) for name, (shape, dtype) in spaces.fields.items()
        }
        options = np.arange(rows) if spaces.masked else np.zeros(rows)
        action = torch.tensor(np.repeat(options[:, None], spaces.action_size, 1).astype(spaces.action_field.dtype))
        copies = self(observation, action)
        if not copies:
            raise ValueError("the list is empty")
        for _, transformed in copies if spaces.masked else ():
            if not torch.equal(transformed.sort(0).values, action):
                raise ValueError("with an action mask, the actions should only be reordered")
            self.mask_sources.append(transformed[:, 0].argsort())
        return len(copies)

    def of_observations(self, observation: Tensors) -> list[Tensors]:
        field, leaf = next(iter(self.observation_leaves.items()))
        rows = observation[field].numel() // math.prod(leaf.shape)
        return [copy for copy, _ in self(observation, self.any_action.expand(rows, -1))]

    def __call__(self, observation: Tensors, action: Tensor) -> list[tuple[Tensors, Tensor]]:
        rows = action.numel() // action.shape[-1]
        arrays = [leaf.to_env(observation[field], rows) for field, leaf in self.observation_leaves.items()]
        actions = [leaf.to_env(action[..., columns], rows) for leaf, columns in self.action_leaves]
        result = self.function(
            assemble(self.observation_space, iter(arrays)), assemble(self.action_space, iter(actions))
        )
        copies = []
        for number, (new_observation, new_action) in enumerate(result if isinstance(result, list) else [result]):
            fields = {
                field: leaf.from_env(new_observation, observation[field], rows)
                for field, leaf in self.observation_leaves.items()
            }
            if self.mask_sources:
                fields["mask"] = observation["mask"].index_select(-1, self.mask_sources[number])
            parts = [leaf.from_env(new_action, action[..., columns], rows) for leaf, columns in self.action_leaves]
            copies.append((observation | fields, torch.cat(parts, dim=-1)))
        return copies
