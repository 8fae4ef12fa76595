"""Compares an agent's spaces with those that its policy was trained on, for `Spaces.misfit`.

The comparisons are lazy, and the caller stops at the first difference, so each may assume that the earlier ones match.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from rltrain.spaces.actions import LARGEST_BOUND, ActionPart, ContinuousPart
from rltrain.spaces.nested import describe_space, dotted, key_of
from rltrain.spaces.observations import ObservationPart
from rltrain.spaces.sets import PaddedPart

# A description of what is compared, followed by its value in training and its value now.
Comparison = tuple[str, *tuple[object, ...]]


def compare_observations(before: Sequence[ObservationPart], now: Sequence[ObservationPart]) -> Iterator[Comparison]:
    yield "observation", *(_names(parts) for parts in (before, now))
    for pair in zip(before, now):
        yield from _compare_observation(*pair)


def compare_actions(before: Sequence[ActionPart], now: Sequence[ActionPart]) -> Iterator[Comparison]:
    yield "action", *(_names(parts) for parts in (before, now))
    for pair in zip(before, now):
        yield from _compare_action(*pair)


def _names(parts: Sequence[ObservationPart | ActionPart]) -> str:
    keys = [key_of(part.path) for part in parts]
    return f"made of {', '.join(keys)}" if any(keys) else "one value"


def _compare_observation(before: ObservationPart, now: ObservationPart) -> Iterator[Comparison]:
    """Compare one part. A Box's bounds are compared only if they change how the part is scaled."""
    if isinstance(before, PaddedPart) or isinstance(now, PaddedPart):
        yield now.name, describe_space(before.space), describe_space(now.space)
        yield f"the padded size of {now.name}", *(getattr(part, "rows", None) for part in (before, now))
        return
    is_same = _axes(before.space.shape) == _axes(now.space.shape) and before.shape == now.shape
    if "categorical" in (before.kind, now.kind):
        is_same = is_same and before.kind == now.kind and _choices(before) == _choices(now)
    if not is_same:
        yield now.name, describe_space(before.space), describe_space(now.space)
    yield f"the kind of {now.name}", before.kind, now.kind
    yield now.name, *(f"divided by {part.full_scale:g}" for part in (before, now))
    yield now.name, *(f"stored as {part.dtype.__name__}" for part in (before, now))


def _choices(part: ObservationPart) -> tuple[list[int], list[int]]:
    return part.categories.tolist(), np.ravel(part.space.start).tolist()


def _compare_action(before: ActionPart, now: ActionPart) -> Iterator[Comparison]:
    name = dotted("action", now.path)
    if type(before) is not type(now) or _axes(before.space.shape) != _axes(now.space.shape):
        yield name, describe_space(before.space), describe_space(now.space)
    yield f"the size of {name}", before.size, now.size
    if isinstance(before, ContinuousPart) and isinstance(now, ContinuousPart):
        yield name, *("rounded" if part.is_integer else "not rounded" for part in (before, now))
    for index in range(now.size):
        entry = f"{name}[{index}]" if now.size > 1 else name
        yield f"the range of {entry}", _range(before, index), _range(now, index)
        if isinstance(before, ContinuousPart) and isinstance(now, ContinuousPart):
            yield f"the scale of {entry}", *("logarithmic" if part.side[index] else "linear" for part in (before, now))


def _range(part: ActionPart, index: int) -> str:
    if isinstance(part, ContinuousPart):
        return f"[{_number(part.low[index])}, {_number(part.high[index])}]"
    start = np.broadcast_to(part.start, part.size)[index]
    return f"{start} to {start + part.choices[index] - 1}"


def _number(value: float) -> str:
    """Format a bound as float32, so that the same bound in another dtype compares equal."""
    return str(np.float32(value + 0.0 if abs(value) < LARGEST_BOUND else value * np.inf)).removesuffix(".0")


def _axes(shape: tuple[int, ...] | None) -> list[int]:
    """Return the shape without its axes of length 1, which do not change the meaning."""
    return [length for length in shape or () if length != 1]
