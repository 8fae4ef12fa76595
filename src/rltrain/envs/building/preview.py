"""Shows what an env's observations look like, before a run decides how to read them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from rltrain.envs.adapters.base import Adapter
from rltrain.spaces.agents import Spaces
from rltrain.spaces.observations import Arrays

# Given the spaces to write them in, it yields batches of observations under random actions, without end.
Play = Callable[[Spaces], Iterator[Arrays]]


def preview(spaces: Spaces, observations: list[Any], infos: list[Any], play: Play | None) -> Iterator[Arrays]:
    """Yield the first observation, and then those of `play`. No step is taken until one is asked for."""
    with suppress(Exception, SystemExit):  # training will meet the same fault, and report it with the env's index
        yield _as_batch(spaces, observations, infos)
        if play:
            yield from play(spaces)


def play_randomly(adapter: Adapter, spaces: Spaces) -> Iterator[Arrays]:
    generator = np.random.default_rng(0)
    batch = _as_batch(spaces, *adapter.reset(0))
    while True:
        (action,) = spaces.allowed_action(batch, lambda shape: generator.uniform(-1, 1, shape))
        outcome = adapter.step([codec.decode(row) for codec, row in zip(spaces.actions, action)])
        batch = _as_batch(spaces, *(adapter.reset(None) if outcome.over else (outcome.observations, outcome.infos)))
        yield batch


def _as_batch(spaces: Spaces, observations: list[Any], infos: list[Any]) -> Arrays:
    batch = spaces.blank(1)
    spaces.write(observations, infos, batch, 0)
    return batch
