"""Checks and copies the values of an observation's parts. networks/inputs.py encodes them."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from rltrain.errors import InputError
from rltrain.spaces.nested import Path, dotted, is_within, key_of, pick

MASK_KEY = "action_mask"
# The value of an absent agent's categorical part. Its one-hot encoding is all zeros.
NO_CATEGORY = -1

Arrays = dict[str, np.ndarray]
# The dotted keys of a nested observation that a network reads. None means all of them.
Keys = Collection[str] | None


@dataclass(frozen=True)
class ObservationPart:
    """One array of a nested observation.

    A vector is stored flat, categories as flat indices from 0, and an image or a grid as [channels, height, width].
    A table that is a set of entities is stored flat too. sets.py has the other parts of sets.
    """

    path: Path
    space: Any
    kind: Literal["vector", "categorical", "image", "grid", "set", "presence", "edges"]
    field: str  # the key under which a batch of observations holds it

    @property
    def name(self) -> str:
        return dotted("observation", self.path)

    @property
    def key(self) -> str:
        """The name by which a user gives this part."""
        return key_of(self.path) or "observation"

    def is_among(self, keys: Keys) -> bool:
        return keys is None or any(is_within(self.path, key) for key in keys)

    @cached_property
    def is_spatial(self) -> bool:
        return self.kind in ("image", "grid")

    @property
    def joins_vector(self) -> bool:
        return self.kind in ("vector", "categorical")

    @cached_property
    def axes(self) -> tuple[int, ...]:
        """The axis order that puts the channels and stacked frames of an image or a grid first."""
        return channels_first(self.space.shape)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        if not self.is_spatial:
            return (math.prod(self.space.shape),)
        *channels, height, width = 1, *(self.space.shape[axis] for axis in self.axes)
        return math.prod(channels), height, width

    @property
    def dtype(self) -> type:
        is_bytes = self.space.dtype == np.uint8 or (self.kind == "grid" and self.space.dtype == np.bool_)
        return np.uint8 if self.is_spatial and is_bytes else np.float32

    @cached_property
    def categories(self) -> np.ndarray:
        """How many values each entry of a categorical part can take."""
        return np.ravel(self.space.n if isinstance(self.space, spaces.Discrete) else self.space.nvec)

    @cached_property
    def full_scale(self) -> float:
        """The number by which a network divides this part, to bring bytes and pixels into [0, 1]."""
        top = float(self.space.high.max()) if isinstance(self.space, spaces.Box) else 1.0
        if self.kind == "image":
            return top if 1 < top <= 65535 else 1.0
        return top if self.kind == "vector" and self.space.dtype == np.uint8 and top == 255 else 1.0

    @cached_property
    def _exact_dtypes(self) -> set[np.dtype]:
        """The dtypes whose values need no check."""
        dtype = self.space.dtype
        return {dtype, np.dtype(np.float32), np.dtype(np.float64)} if dtype.kind == "f" else {dtype}

    @cached_property
    def _ranges(self) -> list[range]:
        """The values that each entry of a categorical part can take."""
        starts = np.ravel(self.space.start).tolist()
        return [range(start, start + count) for start, count in zip(starts, self.categories.tolist())]

    def write(self, observation: Any, field: np.ndarray, row: int, agent: int) -> None:
        """Copy this part of one agent's raw observation into `field` [rows, agents, ...], which may be wider."""
        space = self.space
        try:
            value = np.asarray(pick(observation, self.path) if self.path else observation)
        except (ValueError, KeyError, IndexError, TypeError):
            raise InputError(f"{self.name} does not fit its space, {space}. Got {observation!r:.200}") from None
        if value.shape != space.shape:
            value = self._reshaped(value)
        if value.dtype not in self._exact_dtypes:
            self._check_cast_is_exact(value)
        if self.kind == "vector":
            field[row, agent, : value.size] = value if value.ndim == 1 else value.ravel()
        elif self.is_spatial:
            field[row, agent] = value.transpose(self.axes).reshape(self.shape)
        elif self.kind != "categorical":
            field[row, agent] = value.ravel()
        else:
            try:
                indices = list(map(range.index, self._ranges, value.ravel().tolist()))
            except ValueError:
                raise InputError(f"{self.name} is {value}, outside its space, {space}.") from None
            field[row, agent, : value.size] = indices

    def _reshaped(self, value: np.ndarray) -> np.ndarray:
        """Reshape a value to its space's shape. Only axes of length 1 may differ, since anything else is ambiguous."""
        shape = self.space.shape
        if value.squeeze().shape != tuple(length for length in shape if length != 1):
            raise InputError(
                f"{self.name} has the shape {value.shape}, but its space has {shape}. Change one to match the other."
            )
        return value.reshape(shape)

    def _check_cast_is_exact(self, value: np.ndarray) -> None:
        dtype = self.space.dtype
        if value.dtype.kind in "biuf":
            if dtype.kind == "f":
                return
            with np.errstate(invalid="ignore"):
                value = value[value.astype(dtype) != value]
        if value.size:
            example = value.ravel().tolist()[0]
            raise InputError(
                f"{self.name} is {value.dtype}, but its space is {dtype}, which cannot hold {example!r:.40}. "
                "Convert it, or change the space."
            )


def channels_first(shape: tuple[int, ...]) -> tuple[int, ...]:
    axes = tuple(range(len(shape)))
    if len(shape) > 2 and shape[-1] < shape[-3]:
        return (*axes[:-3], axes[-1], axes[-3], axes[-2])
    return axes


def is_categorical(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
