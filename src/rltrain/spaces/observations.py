"""Turns one agent's raw observation into the arrays that networks read: a vector, and images."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from rltrain.errors import InputError

MASK_KEY = "action_mask"

Arrays = dict[str, np.ndarray]
Path = tuple[str | int, ...]


@dataclass(frozen=True)
class ObservationPart:
    """One array of a nested observation, and where it goes."""

    path: Path
    space: Any
    field: str  # "vector", or the name of an image
    columns: slice  # its place in the vector
    scale: float  # brings bytes into [0, 1]
    axes: tuple[int, ...] = ()  # for an image, the order of axes that puts its channels first

    @property
    def name(self) -> str:
        return ".".join(["observation", *map(str, self.path)])

    @property
    def image_shape(self) -> tuple[int, int, int]:
        *channels, height, width = (self.space.shape[axis] for axis in self.axes)
        return int(np.prod(channels)), height, width

    def pick(self, observation: Any) -> Any:
        for key in self.path:
            observation = observation[key]
        return observation


def walk(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The leaves of a space. Keys are sorted, so that their order in the env never matters."""
    if isinstance(space, spaces.Dict):
        for key in sorted(space.spaces, key=str):
            if path or key != MASK_KEY:
                yield from walk(space[key], (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from walk(part, (*path, index))
    elif isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        yield path, space
    else:
        raise InputError(
            f"observations of type {type(space).__name__} are not supported. Wrap the env so that it gives "
            "Box, Discrete, MultiDiscrete, MultiBinary, or a Dict or Tuple of those."
        )


def image_axes(space: spaces.Space) -> tuple[int, ...]:
    """The axis order that puts an image's channels (and stacked frames) first; empty if it is no image."""
    if not isinstance(space, spaces.Box) or not 2 <= len(space.shape) <= 4:
        return ()
    shape, is_bytes = space.shape, space.dtype == np.uint8
    if len(shape) == 2:
        return (0, 1) if is_bytes and min(shape) >= 16 else ()
    axes = tuple(range(len(shape)))
    if shape[-1] < shape[-3]:
        axes = (*axes[:-3], axes[-1], axes[-3], axes[-2])
    return axes if min(shape[axis] for axis in axes[-2:]) >= (5 if is_bytes else 16) else ()


class ObservationCodec:
    """Flattens and concatenates every leaf that is no image; discrete leaves become one-hot."""

    def __init__(self, space: spaces.Space) -> None:
        self.leaves: list[ObservationPart] = []
        self.images: dict[str, ObservationPart] = {}
        self.size = 0
        for path, part in walk(space):
            top = float(part.high.max()) if isinstance(part, spaces.Box) else 1.0
            if axes := image_axes(part):
                scale = 1 / top if 1 < top <= 65535 else 1.0
                leaf = ObservationPart(path, part, f"image{len(self.images)}", slice(0), scale, axes)
                self.images[leaf.field] = leaf
            else:
                columns = slice(self.size, self.size + spaces.flatdim(part))
                leaf = ObservationPart(
                    path, part, "vector", columns, 1 / 255 if part.dtype == np.uint8 and top == 255 else 1.0
                )
                self.size = columns.stop
            self.leaves.append(leaf)

    def write(self, observation: Any, out: Arrays, row: tuple[int, int]) -> None:
        """Copy `observation` into the zeroed `out[field][row]`."""
        for leaf in self.leaves:
            space, target = leaf.space, out[leaf.field][row]
            try:
                value = np.asarray(leaf.pick(observation)).reshape(space.shape)
            except (ValueError, KeyError, IndexError, TypeError):
                raise InputError(f"{leaf.name} does not fit its space, {space}. Got {observation!r:.200}") from None
            if leaf.axes:
                target[:] = value.transpose(leaf.axes).reshape(target.shape)
            elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
                sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
                index = np.ravel(value - space.start).astype(np.int64)
                if ((index < 0) | (index >= sizes)).any():
                    raise InputError(f"{leaf.name} is {value}, outside its space, {space}.")
                target[leaf.columns.start + np.cumsum(sizes) - sizes + index] = 1
            else:
                target[leaf.columns] = value.ravel() if leaf.scale == 1 else value.ravel() * leaf.scale

    def name_at(self, field: str, column: int) -> str:
        """Which part of the raw observation an encoded value came from."""
        for leaf in self.leaves:
            if leaf.field == field and (leaf.axes or leaf.columns.start <= column < leaf.columns.stop):
                return leaf.name if leaf.axes else f"{leaf.name}[{column - leaf.columns.start}]"
        return field
