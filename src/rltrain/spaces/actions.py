"""Turns an algorithm's action into one of the env's space.

Algorithms see a flat vector: values in [-1, 1] for a Box, and otherwise one index from 0 for each choice.
"""

from typing import Any

import numpy as np
from gymnasium import spaces

from rltrain.errors import InputError

# Envs write "no bound" as infinity or as the largest float32.
LARGEST_BOUND = 1e30


class ContinuousPart:
    continuous = True

    def __init__(self, space: spaces.Box) -> None:
        self.space = space
        self.low, self.high = space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
        self.size = self.low.size
        self.bounded = (np.abs(self.low) < LARGEST_BOUND) & (np.abs(self.high) < LARGEST_BOUND)
        low, high = np.where(self.bounded, self.low, -1.0), np.where(self.bounded, self.high, 1.0)
        self.centre, self.radius = (high + low) / 2, (high - low) / 2
        self.is_integer = not np.issubdtype(space.dtype, np.floating)
        self.is_unit = space.dtype == np.float32 and bool((self.low == -1).all() and (self.high == 1).all())

    def decode_flat(self, action: np.ndarray) -> np.ndarray:
        """Scale and clip; `action` may have leading axes."""
        if self.is_unit:
            return np.minimum(np.maximum(action, -1), 1)
        scaled = np.minimum(np.maximum(action * self.radius + self.centre, self.low), self.high)
        return (np.rint(scaled) if self.is_integer else scaled).astype(self.space.dtype)

    def decode(self, action: np.ndarray) -> np.ndarray:
        return self.decode_flat(action[: self.size]).reshape(self.space.shape)

    def encode(self, action: Any) -> np.ndarray:
        return (np.ravel(action) - self.centre) / np.where(self.radius > 0, self.radius, 1)


class DiscretePart:
    continuous = False

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary) -> None:
        self.space = space
        self.is_scalar = isinstance(space, spaces.Discrete)
        if isinstance(space, spaces.MultiBinary):
            self.choices = np.full(spaces.flatdim(space), 2)
        else:
            self.choices = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        self.start = np.ravel(getattr(space, "start", 0)).astype(np.int64)
        self.size = self.choices.size

    def decode(self, action: np.ndarray) -> Any:
        if self.is_scalar:
            return action.item(0) + self.start.item(0)
        return (action[: self.size] + self.start).astype(self.space.dtype).reshape(self.space.shape)

    def encode(self, action: Any) -> np.ndarray:
        return np.ravel(action) - self.start

    def restrict(self, allowed: np.ndarray, mask: Any) -> None:
        """Apply the env's mask, given flat or as one array per choice, to `allowed` [size, most choices]."""
        flat = np.concatenate([np.ravel(part) for part in mask]) if isinstance(mask, tuple) else np.ravel(mask)
        if flat.size != self.choices.sum():
            raise InputError(f"action_mask has {flat.size} entries, but {self.space} needs {self.choices.sum()}.")
        for row, part in zip(allowed, np.split(flat, np.cumsum(self.choices)[:-1])):
            if part.any():  # last observations often allow nothing
                row[: part.size] = part != 0


def action_codec(space: spaces.Space) -> ContinuousPart | DiscretePart:
    if isinstance(space, spaces.Box):
        return ContinuousPart(space)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return DiscretePart(space)
    raise InputError(
        f"actions of type {type(space).__name__} are not supported. "
        "Wrap the env so that it takes Box, Discrete, MultiDiscrete or MultiBinary."
    )
