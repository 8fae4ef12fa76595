"""Decides whether each array of an observation is a vector, an image or a grid, and drops the keys to ignore."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rltrain.errors import InputError
from rltrain.spaces.nested import Path, dotted, is_within, key_of, leaves, pick
from rltrain.spaces.observations import MASK_KEY, channels_first

# One word for all parts, or one for each key.
KindSetting = str | Mapping[str, str]

# A picture is at least this many pixels a side. A smaller one is known by its bright values.
PICTURE_SIDE = 16
BRIGHT = 64
MIN_BYTE_MAP_SIDE = 5
MIN_MAP_SIDE = 3


def check_keys(setting: str, keys: Collection[str], agent_spaces: Collection[spaces.Space]) -> None:
    paths = [path for space in agent_spaces for path, _ in leaves(space) if path]
    for key in keys:
        if not any(is_within(path, key) for path in paths):
            known = ", ".join(dict.fromkeys(map(key_of, paths)))
            raise InputError(
                f"{setting} names {key}, but the observation has "
                + (f"only these keys: {known}." if known else "no keys.")
            )


def without_keys(space: spaces.Space, keys: Collection[str], path: Path = ()) -> spaces.Space:
    if isinstance(space, spaces.Dict):
        kept = [key for key in space.spaces if key_of((*path, key)) not in keys]
        return spaces.Dict([(key, without_keys(space[key], keys, (*path, key))) for key in kept])
    if isinstance(space, spaces.Tuple):
        # An empty Dict keeps the others at their indices.
        return spaces.Tuple(
            spaces.Dict() if key_of((*path, index)) in keys else without_keys(part, keys, (*path, index))
            for index, part in enumerate(space.spaces)
        )
    return space


def choose_kinds(space: spaces.Space, first: Any, setting: KindSetting, convolves: bool) -> dict[str, str]:
    """The kind of each array of one agent's observation, by name. `first` is what it saw first, or None.

    `convolves` says that a CNN was asked for.
    """
    arrays = [
        (path, leaf)
        for path, leaf in leaves(space)
        if isinstance(leaf, spaces.Box | spaces.MultiBinary) and path[:1] != (MASK_KEY,)
    ]
    kinds = {}
    for path, leaf in arrays:
        if isinstance(setting, str):
            # One word leaves alone the plain vectors that stand beside a map.
            has_map = any(len(other.shape) > 1 for _, other in arrays)
            kind = "auto" if has_map and len(leaf.shape) < 2 else setting
        else:
            kind = next((setting[key] for key in sorted(setting, reverse=True) if is_within(path, key)), "auto")
        name = dotted("observation", path)
        if kind != "auto" and not {"vector": 0, "grid": 1, "image": 2}[kind] <= len(leaf.shape):
            raise InputError(f"{name} has the shape {leaf.shape}: too few axes for env.observation_kind={kind}.")
        kinds[name] = _automatic(leaf, _brightest(first, path), convolves) if kind == "auto" else kind
    return kinds


def _brightest(observation: Any, path: Path) -> float:
    try:
        return float(np.max(pick(observation, path)))
    except (KeyError, IndexError, TypeError, ValueError):  # a misfit is named when it is written
        return 0.0


def _automatic(space: Any, brightest: float, convolves: bool) -> str:
    shape = space.shape
    if not 2 <= len(shape) <= 4:
        return "vector"
    side = min(shape[axis] for axis in channels_first(shape)[-2:])
    is_bytes = space.dtype == np.uint8
    if len(shape) == 2:
        return "image" if is_bytes and side >= PICTURE_SIDE else "vector"
    is_flags = isinstance(space, spaces.MultiBinary) or space.dtype == np.bool_
    if is_flags and side >= MIN_BYTE_MAP_SIDE:
        return "grid"
    if is_bytes and side >= MIN_BYTE_MAP_SIDE:
        return "image" if side >= PICTURE_SIDE or brightest >= BRIGHT else "grid"
    if isinstance(space, spaces.Box) and side >= PICTURE_SIDE:
        has_pixel_bounds = space.low.min() in (-1, 0) and space.high.max() in (1, 255, 65535)
        return "image" if has_pixel_bounds else "grid"
    return "grid" if convolves and side >= MIN_MAP_SIDE else "vector"
