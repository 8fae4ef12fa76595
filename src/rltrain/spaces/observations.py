"""An observation's named parts. Here they are only checked and copied: networks/inputs.py encodes them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from rltrain.errors import InputError
from rltrain.spaces.nested import SUPPORTED, SUPPORTED_IN_WORDS, Path, dotted, leaves, pick

MASK_KEY = "action_mask"
# What an absent agent has for a categorical part. Its one-hot form is all zeros.
NO_CATEGORY = -1

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class ObservationPart:
    """One array of a nested observation.

    A vector is stored flat, categories as flat indices from 0, and an image as [channels, height, width].
    """

    path: Path
    space: Any
    kind: Literal["vector", "categorical", "image"]
    field: str  # where a batch of observations holds it

    @property
    def name(self) -> str:
        return dotted("observation", self.path)

    @cached_property
    def axes(self) -> tuple[int, ...]:
        """For an image, the order of axes that puts its channels and stacked frames first."""
        return _channels_first(self.space.shape)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        if self.kind != "image":
            return (math.prod(self.space.shape),)
        *channels, height, width = (self.space.shape[axis] for axis in self.axes)
        return math.prod(channels), height, width

    @property
    def dtype(self) -> type:
        return np.uint8 if self.kind == "image" and self.space.dtype == np.uint8 else np.float32

    @cached_property
    def categories(self) -> np.ndarray:
        """How many values each entry of a categorical part can take."""
        return np.ravel(self.space.n if isinstance(self.space, spaces.Discrete) else self.space.nvec)

    @cached_property
    def full_scale(self) -> float:
        """What a network divides it by, to bring bytes and pixels into [0, 1]."""
        top = float(self.space.high.max()) if isinstance(self.space, spaces.Box) else 1.0
        if self.kind == "image":
            return top if 1 < top <= 65535 else 1.0
        return top if self.space.dtype == np.uint8 and top == 255 else 1.0

    def write(self, observation: Any, target: np.ndarray) -> None:
        """Copy this part of one agent's raw observation into its row of `field`, which may be longer."""
        space = self.space
        try:
            value = np.asarray(pick(observation, self.path)).reshape(space.shape)
        except (ValueError, KeyError, IndexError, TypeError):
            raise InputError(f"{self.name} does not fit its space, {space}. Got {observation!r:.200}") from None
        if self.kind == "image":
            target[:] = value.transpose(self.axes).reshape(target.shape)
        elif self.kind == "categorical":
            index = np.ravel(value - space.start).astype(np.int64)
            if ((index < 0) | (index >= self.categories)).any():
                raise InputError(f"{self.name} is {value}, outside its space, {space}.")
            target[: index.size] = index
        else:
            target[: value.size] = value.ravel()


def _channels_first(shape: tuple[int, ...]) -> tuple[int, ...]:
    axes = tuple(range(len(shape)))
    if len(shape) > 2 and shape[-1] < shape[-3]:
        return (*axes[:-3], axes[-1], axes[-3], axes[-2])
    return axes


def _is_image(space: spaces.Space) -> bool:
    if not isinstance(space, spaces.Box) or not 2 <= len(space.shape) <= 4:
        return False
    is_bytes = space.dtype == np.uint8
    side = min(space.shape[axis] for axis in _channels_first(space.shape)[-2:])
    if len(space.shape) == 2:
        return is_bytes and side >= 16
    return side >= (5 if is_bytes else 16)


def _parts_of(space: spaces.Space) -> list[ObservationPart]:
    parts = []
    for path, leaf in leaves(space):
        if path[:1] == (MASK_KEY,):
            continue
        if not isinstance(leaf, SUPPORTED):
            raise InputError(
                f"observations of type {type(leaf).__name__} are not supported. "
                f"Wrap the env so that it gives {SUPPORTED_IN_WORDS}."
            )
        is_categorical = isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)
        kind: Any = "categorical" if is_categorical else "image" if _is_image(leaf) else "vector"
        parts.append(ObservationPart(path, leaf, kind, field=""))
    return parts


def observation_parts(agent_spaces: Sequence[spaces.Space]) -> list[list[ObservationPart]]:
    """Each agent's parts.

    A field is named after its part. Where agents differ, their first images share a field, and so do their first
    other parts, and their second, and so on.
    """
    fields: dict[tuple[bool, int], str] = {}
    by_agent = []
    for space in agent_spaces:
        placed: list[ObservationPart] = []
        for part in _parts_of(space):
            is_image = part.kind == "image"
            position = is_image, sum((earlier.kind == "image") == is_image for earlier in placed)
            if position not in fields:
                is_taken = part.name in fields.values()
                fields[position] = f"{part.name}#{len(fields)}" if is_taken else part.name
            placed.append(replace(part, field=fields[position]))
        by_agent.append(placed)
    if len({tuple(part.shape for part in parts if part.kind == "image") for parts in by_agent}) > 1:
        raise InputError("the agents see images of different shapes. Resize them to one shape with a wrapper.")
    return by_agent
