"""Checks the actions that a scripted policy returns, and gives them the shapes and types of the action space."""

import math
from typing import Any

import numpy as np

from rltrain.errors import InputError
from rltrain.spaces.actions import ActionCodec, ActionPart, ContinuousPart, DiscretePart
from rltrain.spaces.nested import assemble, describe_space, pick


class _Misfit(Exception):
    """Its text says what is wrong with an action."""


def checked_action(policy: str, action: Any, codec: ActionCodec, mask: Any) -> Any:
    """Return one agent's action as the env takes it. A continuous one is clipped, as a trained policy's is."""
    values = []
    for part, (row,) in zip(codec.parts, checked_parts(policy, action, codec, 1)):
        if isinstance(part, DiscretePart) and mask is not None:
            allowed = np.ones((part.size, part.choices.max()), bool)
            part.restrict(allowed, mask)
            if not allowed[np.arange(part.size), row - part.start].all():
                raise forbidden(policy, action)
        is_scalar = isinstance(part, DiscretePart) and part.is_scalar
        values.append(row.item() if is_scalar else row.reshape(part.space.shape or ()))
    return assemble(codec.space, iter(values))


def forbidden(policy: str, action: Any) -> InputError:
    return InputError(f"the policy {policy} returned {action!r:.100}, which the action mask forbids.")


def checked_parts(policy: str, actions: Any, codec: ActionCodec, count: int) -> list[np.ndarray]:
    """Return each part of the actions of `count` envs, as [count, size] in the env's units."""
    try:
        return [_checked_part(actions, part, count) for part in codec.parts]
    except _Misfit as misfit:
        returned = " ".join(f"{actions!r:.100}".split())
        space = describe_space(codec.space) + (f", for each of {count} envs" if count > 1 else "")
        raise InputError(f"the policy {policy} returned {returned}, {misfit}. The env takes {space}.") from None


def _checked_part(actions: Any, part: ActionPart, count: int) -> np.ndarray:
    try:
        value = pick(actions, part.path)
        values = np.asarray(value.numpy(force=True) if hasattr(value, "is_cpu") else value)
    except (KeyError, IndexError, TypeError, ValueError):
        raise _Misfit("which is not laid out as an action is") from None
    if values.dtype.kind not in "biuf":
        raise _Misfit("which is not made of numbers")
    shape = (count, *(part.space.shape or ()))
    is_flat = values.shape == (math.prod(shape),) and count == 1
    if not is_flat and values.squeeze().shape != tuple(length for length in shape if length != 1):
        raise _Misfit(f"which has the shape {values.shape}")
    values = values.reshape(count, part.size)
    if not np.isfinite(values).all():
        raise _Misfit("which is not finite")
    if isinstance(part, ContinuousPart):
        values = np.minimum(np.maximum(values, part.low), part.high)
        return (np.rint(values) if part.is_integer else values).astype(part.space.dtype)
    indices = values - part.start
    if ((indices < 0) | (indices >= part.choices) | (indices % 1 != 0)).any():
        raise _Misfit("which is not one of the actions")
    return values.astype(part.space.dtype)
