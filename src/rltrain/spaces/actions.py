"""Splits an action into parts, and converts between an algorithm's actions and the env's.

An algorithm's action is one flat row of all the parts: values in [-1, 1] for a Box, and otherwise indices from 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from rltrain.errors import InputError
from rltrain.spaces.nested import SUPPORTED, SUPPORTED_IN_WORDS, Path, assemble, dotted, leaves, pick
from rltrain.spaces.observations import MASK_KEY

# Envs write "no bound" as infinity or as the largest float32.
LARGEST_BOUND = 1e30
# A dimension with one bound has an exponential scale. A change of 1 in the policy's output changes the exponent by
# this.
GROWTH = 1 / 3
# The action equals its bound at the least exponent, and stops growing at the greatest.
LEAST_EXPONENT = -3
MOST_EXPONENT = 20
# NumPy takes longer to convert a Python number than to clip a small action.
_ONE = np.array(1, np.float32)
_MINUS_ONE = np.array(-1, np.float32)


class ContinuousPart:
    """Maps the policy's output u to `centre + radius * u`, so that [-1, 1] spans a dimension's bounds.

    With only a lower bound b, u maps to b + max(|b|, 1) (exp(u / 3) - exp(-3)), and an upper bound mirrors that. This
    scale covers many orders of magnitude, and exploration does not start where actions are clipped.
    """

    def __init__(self, space: spaces.Box, path: Path = (), scales_one_sided: bool = True) -> None:
        self.space = space
        self.path = path
        self.low = space.low.ravel().astype(np.float64)
        self.high = space.high.ravel().astype(np.float64)
        self.size = self.low.size
        has_low, has_high = np.abs(self.low) < LARGEST_BOUND, np.abs(self.high) < LARGEST_BOUND
        self.bounded = has_low & has_high
        # 1 where a dimension has only a lower bound, -1 where it has only an upper one, and otherwise 0.
        self.side = has_low.astype(float) - has_high if scales_one_sided else np.zeros(self.size)
        self.has_one_sided = bool(self.side.any())
        low = np.where(self.bounded, self.low, -1.0)
        high = np.where(self.bounded, self.high, 1.0)
        bound = np.select([self.side > 0, self.side < 0], [self.low, self.high])
        # A tiny bound such as 0.001 only means "positive" and says nothing about the units, so use at least 1.
        self.radius = np.where(self.side, np.maximum(np.abs(bound), 1), (high - low) / 2)
        self.centre = (high + low) / 2 + bound - self.side * self.radius * np.exp(LEAST_EXPONENT)
        self.is_integer = not np.issubdtype(space.dtype, np.floating)
        self.is_unit = space.dtype == np.float32 and bool((self.low == -1).all() and (self.high == 1).all())

    def decode_flat(self, action: np.ndarray) -> np.ndarray:
        """Scale and clip `action` [..., size]."""
        if self.is_unit:
            return np.minimum(np.maximum(action, _MINUS_ONE), _ONE)
        if self.has_one_sided:
            exponent = np.minimum(GROWTH * self.side * action, MOST_EXPONENT)
            action = np.where(self.side, self.side * np.exp(exponent), action)
        scaled = np.minimum(np.maximum(action * self.radius + self.centre, self.low), self.high)
        return (np.rint(scaled) if self.is_integer else scaled).astype(self.space.dtype)

    def decode(self, action: np.ndarray) -> np.ndarray:
        return self.decode_rows(action[None])[0]

    def decode_rows(self, actions: np.ndarray) -> list[np.ndarray]:
        values = self.decode_flat(actions[:, : self.size])
        if len(shape := self.space.shape) == 1:
            return [values[row] for row in range(len(values))]
        return [row.reshape(shape) for row in values]

    def encode(self, action: Any) -> np.ndarray:
        return self.encode_flat(np.ravel(action))

    def encode_flat(self, action: np.ndarray) -> np.ndarray:
        """Convert the env's `action` [..., size] to the policy's scale."""
        values = (action - self.centre) / np.where(self.radius > 0, self.radius, 1)
        if self.has_one_sided:
            one_sided = self.side != 0
            side = self.side[one_sided]
            distance = np.maximum(side * values[..., one_sided], np.exp(LEAST_EXPONENT))
            values[..., one_sided] = side * np.log(distance) / GROWTH
        return values


class DiscretePart:
    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary, path: Path = ()) -> None:
        self.space = space
        self.path = path
        self.is_scalar = isinstance(space, spaces.Discrete)
        if isinstance(space, spaces.MultiBinary):
            self.choices = np.full(spaces.flatdim(space), 2)
        else:
            self.choices = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        self.start = np.ravel(getattr(space, "start", 0)).astype(np.int64)
        self.size = self.choices.size

    def decode(self, action: np.ndarray) -> Any:
        return self.decode_rows(action[None])[0]

    def decode_rows(self, actions: np.ndarray) -> list[Any]:
        if self.is_scalar:
            start = self.start.item(0)
            return [int(row[0]) + start for row in actions.tolist()]
        values = (actions[:, : self.size] + self.start).astype(self.space.dtype)
        return [row.reshape(self.space.shape) for row in values]

    def encode(self, action: Any) -> np.ndarray:
        return np.ravel(action) - self.start

    @cached_property
    def one_row(self) -> tuple[int, int]:
        """The shape of the allowed options, if there is one choice and no padding."""
        return 1, int(self.choices.sum())

    def restrict(self, allowed: np.ndarray, whole_mask: Any) -> None:
        """Write this part of the env's mask into `allowed` [size, most options]. It may be flat, or one per choice."""
        try:
            mask = pick(whole_mask, self.path)
        except (KeyError, IndexError, TypeError):
            raise InputError(
                f"{dotted(MASK_KEY, self.path)} is missing. Nest the mask as the action is, with None for no mask."
            ) from None
        if mask is None:
            return
        if type(mask) is np.ndarray and (1, *mask.shape) == allowed.shape == self.one_row and mask.dtype.kind != "O":
            if np.count_nonzero(mask):  # a game's mask comes at every move, so its usual form has a short way
                allowed[0] = mask
            return
        is_by_choice = isinstance(mask, tuple | list) or getattr(mask, "dtype", None) == np.object_
        flat = np.concatenate([np.ravel(choice_mask) for choice_mask in mask]) if is_by_choice else np.ravel(mask)
        if flat.size != self.choices.sum():
            raise InputError(
                f"{dotted(MASK_KEY, self.path)} has {flat.size} entries, but {self.space} needs {self.choices.sum()}."
            )
        for row, options in zip(allowed, np.split(flat, np.cumsum(self.choices)[:-1])):
            if options.any():  # a terminal observation often allows no action
                row[: options.size] = options != 0


ActionPart = ContinuousPart | DiscretePart


def with_bound(space: spaces.Space, bound: float) -> spaces.Space:
    """Return the space with ± `bound` in place of every missing bound of a Box."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, with_bound(part, bound)) for key, part in space.spaces.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(with_bound(part, bound) for part in space.spaces)
    if not isinstance(space, spaces.Box):
        return space
    low = np.where(space.low > -LARGEST_BOUND, space.low, np.minimum(-bound, space.high))
    high = np.where(space.high < LARGEST_BOUND, space.high, np.maximum(bound, low))
    if (is_empty := (low == high) & (space.low < space.high)).any():
        raise InputError(
            f"env.action_bound={bound:g} leaves no room for an action whose own bound is {low[is_empty][0]:g}. "
            "Give a larger one."
        )
    return spaces.Box(low.astype(space.dtype), high.astype(space.dtype), dtype=space.dtype.type)


def action_parts(space: spaces.Space, scales_one_sided: bool) -> list[ActionPart]:
    parts: list[ActionPart] = []
    for path, leaf in leaves(space):
        if not isinstance(leaf, SUPPORTED):
            raise InputError(
                f"actions of type {type(leaf).__name__} are not supported. "
                f"Wrap the env so that it takes {SUPPORTED_IN_WORDS}."
            )
        if isinstance(leaf, spaces.Box):
            parts.append(ContinuousPart(leaf, path, scales_one_sided))
        else:
            parts.append(DiscretePart(leaf, path))
    if not parts:
        raise InputError(f"the action space {space} is empty.")
    return parts


@dataclass(frozen=True, eq=False)
class ActionSlot:
    """The same part of every agent's action, padded to the largest. A policy has one distribution for each slot."""

    continuous: bool
    columns: slice  # in the flat row
    mask_field: str  # the key under which a batch of observations holds its action mask
    usable: np.ndarray  # [agents, *shape]: false on padding

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a policy's output: [dimensions] for means, or [choices, most options] for logits."""
        return self.usable.shape[1:]


def action_slots(by_agent: Sequence[Sequence[ActionPart]]) -> list[ActionSlot]:
    if len({tuple(map(type, parts)) for parts in by_agent}) > 1:
        raise InputError("some agents act continuously where others act discretely. Give all of them one kind.")
    slots: list[ActionSlot] = []
    for number, parts in enumerate(zip(*by_agent)):
        usable = _usable(parts)
        start = slots[-1].columns.stop if slots else 0
        columns = slice(start, start + usable.shape[1])
        slots.append(ActionSlot(isinstance(parts[0], ContinuousPart), columns, f"mask{number or ''}", usable))
    return slots


def _usable(parts: Sequence[Any]) -> np.ndarray:
    size = max(part.size for part in parts)
    if isinstance(parts[0], ContinuousPart):
        return np.array([np.arange(size) < part.size for part in parts])
    options = np.arange(max(part.choices.max() for part in parts))
    # Padding is a choice with one option, which has no entropy and no gradient.
    choices = np.array([np.pad(part.choices, (0, size - part.size), constant_values=1) for part in parts])
    return options < choices[..., None]


class ActionCodec:
    """Converts between one agent's actions in the env and the algorithm's flat row."""

    def __init__(self, space: spaces.Space, parts: list[ActionPart], slots: list[ActionSlot]) -> None:
        self.space = space
        self.parts = parts
        self.slots = slots
        self.is_nested = bool(parts[0].path)

    def decode(self, row: np.ndarray) -> Any:
        return self.decode_rows(row[None])[0]

    def decode_rows(self, rows: np.ndarray) -> list[Any]:
        """Return the env's action for each of `rows` [envs, size]."""
        if not self.is_nested:
            return self.parts[0].decode_rows(rows)
        by_part = [part.decode_rows(rows[:, slot.columns]) for part, slot in zip(self.parts, self.slots)]
        return [assemble(self.space, iter(values)) for values in zip(*by_part)]

    def encode(self, action: Any, row: np.ndarray) -> None:
        for part, slot in zip(self.parts, self.slots):
            row[slot.columns][: part.size] = part.encode(pick(action, part.path))

    def discrete_parts(self) -> list[tuple[DiscretePart, ActionSlot]]:
        return [(part, slot) for part, slot in zip(self.parts, self.slots) if isinstance(part, DiscretePart)]
