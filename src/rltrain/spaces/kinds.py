"""Decides whether each array of an observation is a vector, an image, a grid or a set, and drops ignored keys."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import islice
from typing import Any

import numpy as np
from gymnasium import spaces

from rltrain.errors import InputError
from rltrain.spaces.agents import Spaces
from rltrain.spaces.nested import Path, is_within, key_of, leaves
from rltrain.spaces.observations import Arrays, ObservationPart

# The value of env.observation_kind: one kind for all parts, or a kind for each key.
KindSetting = str | Mapping[str, str]

# The image CNNs need at least this height and width.
PICTURE_SIDE = 16
# An array counts as an image once it holds a value of at least this.
BRIGHT = 64
# If all other values are at most this, then 255 is a cell code (such as "unknown") and not a white pixel.
SMALL_CODE = 16
# An image-sized array that stays dark for this many observations is a grid of cell codes.
MOST_OBSERVATIONS = 200
MIN_BYTE_MAP_SIDE = 5
MIN_MAP_SIDE = 3


def check_keys(setting: str, keys: Collection[str], agent_spaces: Collection[spaces.Space]) -> None:
    paths = [path for space in agent_spaces for path, _ in leaves(space) if path]
    for key in keys:
        if not any(is_within(path, key) for path in paths):
            known = ", ".join(dict.fromkeys(map(key_of, paths)))
            detail = f"only these keys: {known}" if known else "no keys"
            raise InputError(f"{setting} names {key}, but the observation has {detail}.")


def without_keys(space: spaces.Space, keys: Collection[str], path: Path = ()) -> spaces.Space:
    if isinstance(space, spaces.Dict):
        kept = [key for key in space.spaces if key_of((*path, key)) not in keys]
        return spaces.Dict([(key, without_keys(space[key], keys, (*path, key))) for key in kept])
    if isinstance(space, spaces.Tuple):
        # An empty Dict replaces an ignored entry, so that the other entries keep their indices.
        return spaces.Tuple(
            spaces.Dict() if key_of((*path, index)) in keys else without_keys(part, keys, (*path, index))
            for index, part in enumerate(space.spaces)
        )
    return space


class _ValueRange:
    """The largest values that one array has held, over all the agents that observe it."""

    highest = 0.0
    highest_below_255 = 0.0

    def add(self, values: np.ndarray) -> None:
        self.highest = max(self.highest, float(values.max()))
        self.highest_below_255 = max(self.highest_below_255, float(values.max(initial=0, where=values != 255)))

    @property
    def are_pixels(self) -> bool:
        return self.highest >= BRIGHT and not 0 < self.highest_below_255 <= SMALL_CODE


def choose_kinds(
    described: Spaces, batches: Iterable[Arrays], setting: KindSetting, convolves: bool
) -> tuple[dict[str, str], ...]:
    """Return each agent's kinds, by the array's name. `convolves` says that the user chose a CNN.

    `described` has no kinds yet, and `batches` yields its observations. A batch is requested only while some kind is
    still undecided.
    """
    by_agent = [[part for part in parts if part.kind == "vector"] for parts in described.observations]
    kinds = tuple({part.name: _kind(part, parts, setting, convolves) for part in parts} for parts in by_agent)
    undecided = [
        (agent, part) for agent, parts in enumerate(by_agent) for part in parts if kinds[agent][part.name] == "either"
    ]
    # Agents pool their values for each name, since all of them must treat that array in the same way.
    ranges: dict[str, _ValueRange] = defaultdict(_ValueRange)
    for number, batch in enumerate(islice(batches, MOST_OBSERVATIONS if undecided else 0)):
        for agent, part in undecided:
            if number == 0 or _is_large(part):
                ranges[part.name].add(batch[part.field][:, agent, : part.shape[0]])
        if all(ranges[part.name].are_pixels for _, part in undecided if _is_large(part)):
            break
    for agent, part in undecided:
        values = ranges[part.name]
        # An array that was always 0 counts as an image only if it has three channels.
        is_dark_camera = values.highest == 0 and _is_large(part) and _sides(part)[-3:-2] == [3]
        kinds[agent][part.name] = "image" if values.are_pixels or is_dark_camera else "grid"
    return kinds


def chosen_kind(part: ObservationPart, setting: KindSetting) -> str:
    """Return the kind that the user chose for a part, or "auto"."""
    if isinstance(setting, str):
        return setting
    return next((setting[key] for key in sorted(setting, reverse=True) if is_within(part.path, key)), "auto")


def _kind(part: ObservationPart, parts: list[ObservationPart], setting: KindSetting, convolves: bool) -> str:
    """Return a part's kind, or "either" if its values must decide between image and grid. `parts` are the agent's."""
    shape = part.space.shape
    kind = chosen_kind(part, setting)
    # A single setting for all parts does not apply to flat vectors if the agent also has a 2D array.
    if isinstance(setting, str) and len(shape) < 2 and any(len(other.space.shape) > 1 for other in parts):
        kind = "auto"
    if kind == "auto":
        return _kind_by_space(part, convolves)
    if kind == "set":
        if len(shape) != 2:
            raise InputError(f"{part.name} has the shape {shape}, but a set is a table of [entities, features].")
    elif len(shape) < {"vector": 0, "grid": 1, "image": 2}[kind]:
        raise InputError(f"{part.name} has the shape {shape}: too few axes for env.observation_kind={kind}.")
    return kind


def _kind_by_space(part: ObservationPart, convolves: bool) -> str:
    space: Any = part.space
    if not 2 <= len(space.shape) <= 4:
        return "vector"
    side = min(_sides(part)[-2:])
    is_bytes = space.dtype == np.uint8
    if is_bytes and _is_large(part):
        top = space.high.max()
        return "image" if top <= 1 else "grid" if top < BRIGHT else "either"
    if len(space.shape) == 2:
        return "vector"
    is_flags = isinstance(space, spaces.MultiBinary) or space.dtype == np.bool_
    if (is_flags or is_bytes) and side >= MIN_BYTE_MAP_SIDE:
        return "grid" if is_flags else "either"
    if isinstance(space, spaces.Box) and _is_large(part):
        top = space.high.max()
        has_pixel_bounds = space.low.min() in (-1, 0) and top in (1, 255, 65535)
        return "grid" if not has_pixel_bounds else "image" if top == 1 else "either"
    return "grid" if convolves and side >= MIN_MAP_SIDE else "vector"


def _sides(part: ObservationPart) -> list[int]:
    """Return the array's shape, with its height and width last."""
    return [part.space.shape[axis] for axis in part.axes]


def _is_large(part: ObservationPart) -> bool:
    return min(_sides(part)[-2:]) >= PICTURE_SIDE
