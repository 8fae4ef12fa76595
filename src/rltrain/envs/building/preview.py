"""Samples an env's observations, so that a run can tell images from grids by their values."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from rltrain.envs.adapters.base import Adapter
from rltrain.spaces.agents import Spaces
from rltrain.spaces.observations import Arrays

# It takes the spaces in which to store observations, and yields batches of them under random actions, forever.
Play = Callable[[Spaces], Iterator[Arrays]]


def preview(spaces: Spaces, observations: list[Any], infos: list[Any], play: Play | None) -> Iterator[Arrays]:
    """Yield the first observation, and then those of `play`. The env is stepped only when a batch is requested."""
    with suppress(Exception, SystemExit):  # training will hit the same error, and report it with the env's index
        yield as_batch(spaces, observations, infos)
        if play:
            yield from play(spaces)


def play_randomly(adapter: Adapter, spaces: Spaces) -> Iterator[Arrays]:
    generator = np.random.default_rng(0)
    batch = as_batch(spaces, *adapter.reset(0))
    while True:
        (action,) = spaces.allowed_action(batch, lambda shape: generator.uniform(-1, 1, shape))
        step = adapter.step([codec.decode(row) for codec, row in zip(spaces.actions, action)])
        batch = as_batch(spaces, *(adapter.reset(None) if step.over else (step.observations, step.infos)))
        yield batch


def as_batch(spaces: Spaces, observations: list[Any], infos: list[Any]) -> Arrays:
    batch = spaces.blank(1)
    spaces.write(observations, infos, batch, 0)
    return batch
