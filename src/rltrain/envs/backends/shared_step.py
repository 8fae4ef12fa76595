"""Passes each step's actions and results between processes, in memory that they share."""

import math
import mmap
import os
import tempfile
from contextlib import suppress
from typing import IO, NamedTuple

import numpy as np

from rltrain.envs.vector import Episode, Step, with_same_names
from rltrain.spaces.agents import Field, Spaces
from rltrain.spaces.observations import Arrays

CACHE_LINE = 128


class Remainder(NamedTuple):
    """The parts of a step that are rare or have no fixed size, and so go through the socket."""

    has_own_observation: bool
    info: Arrays
    episodes: list[Episode]


def nameless_file() -> IO[bytes]:
    """Return a file to map. It has no name, so no kill can leak it, and it does not count toward /dev/shm."""
    with suppress(AttributeError, OSError):  # only Linux has this call, and a sandbox may forbid it
        return open(os.memfd_create("rltrain-envs"), "r+b")
    return tempfile.TemporaryFile()


class SharedStep:
    """Every process maps the same file, and writes only the rows of its own envs."""

    def __init__(self, descriptor: int, spaces: Spaces, num_envs: int) -> None:
        outcomes = {"reward": Field((), np.float32), "terminated": Field((), bool), "truncated": Field((), bool)}
        groups = {"actions": spaces.action_field}, spaces.fields, spaces.fields, outcomes
        batch = num_envs, spaces.num_agents
        size = sum(_padded_bytes(batch, field) for group in groups for field in group.values())
        if os.fstat(descriptor).st_size < size:
            os.ftruncate(descriptor, size)
        memory = mmap.mmap(descriptor, size)
        arrays: list[Arrays] = [{} for _ in groups]
        offset = 0
        for placed, group in zip(arrays, groups):
            for name, field in group.items():
                placed[name] = np.ndarray((*batch, *field.shape), field.dtype, memory, offset)
                offset += _padded_bytes(batch, field)
        self.actions = arrays[0]["actions"]
        self.observation, self.next_observation = arrays[1:3]
        self.reward, self.terminated, self.truncated = arrays[3].values()

    def write(self, step: Step, rows: slice) -> Remainder | None:
        """Write the step of some envs, and return whatever did not fit."""
        self.reward[rows] = step.reward
        self.terminated[rows] = step.terminated
        self.truncated[rows] = step.truncated
        for name, field in step.next_observation.items():
            self.next_observation[name][rows] = field
        if has_own_observation := step.observation is not step.next_observation:
            for name, field in step.observation.items():
                self.observation[name][rows] = field
        return Remainder(has_own_observation, step.info, step.episodes) if has_own_observation or step.info else None

    def read(self, remainders: list[Remainder | None], shares: list[slice]) -> Step:
        """Return a copy of the whole step, given what `write` returned for each share of the rows."""
        observation = next_observation = {name: field.copy() for name, field in self.next_observation.items()}
        outcomes = self.reward.copy(), self.terminated.copy(), self.truncated.copy()
        if not any(remainders):
            return Step(observation, next_observation, *outcomes, {}, [])
        parts = [remainder or Remainder(False, {}, []) for remainder in remainders]
        if changed := [rows for part, rows in zip(parts, shares) if part.has_own_observation]:
            observation = {name: field.copy() for name, field in next_observation.items()}
            for rows in changed:
                for name, field in observation.items():
                    field[rows] = self.observation[name][rows]
        infos = with_same_names([part.info for part in parts], [self.reward[rows] for rows in shares])
        info = {name: np.concatenate([each[name] for each in infos]) for name in infos[0]}
        return Step(observation, next_observation, *outcomes, info, [each for part in parts for each in part.episodes])


def _padded_bytes(batch: tuple[int, int], field: Field) -> int:
    size = math.prod((*batch, *field.shape)) * np.dtype(field.dtype).itemsize
    return math.ceil(size / CACHE_LINE) * CACHE_LINE
