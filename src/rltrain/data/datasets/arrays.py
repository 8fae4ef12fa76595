"""Reads a user's own logs from a NumPy `.npz` file, whose arrays have one row for each step, as in D4RL."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rltrain.errors import InputError, suggest
from rltrain.spaces.nested import assemble, dotted, leaves

SUFFIX = ".npz"
INFOS = "infos."
# Each flag may also have Minari's name or D4RL's.
_FLAGS = {"terminated": ("terminations", "terminals"), "truncated": ("truncations", "timeouts")}


class Episode(NamedTuple):
    """It has the fields of Minari's episodes."""

    id: int
    observations: Any
    actions: Any
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    infos: dict[str, np.ndarray]


class ArrayDataset:
    """Offers the part of a Minari dataset's interface that loading uses. The spaces are the env's.

    Without `next_observations`, the last step of an episode that did not terminate has no outcome, and is left out.
    """

    def __init__(
        self, file: Path, observation_space: gym.Space, action_space: gym.Space | None, needs_rewards: bool
    ) -> None:
        self.file = file
        self.observation_space = observation_space
        self.action_space = action_space
        self.arrays = self._read()
        self.terminated, truncated = (self._flag(name) for name in _FLAGS)
        self.count = len(self.terminated)
        self.observations = self._parts("observations", observation_space)
        has_next = any(name.startswith("next_observations") for name in self.arrays)
        self.next_observations = self._parts("next_observations", observation_space) if has_next else None
        self.actions = self._parts("actions", action_space) if action_space is not None else None
        has_rewards = needs_rewards or "rewards" in self.arrays
        self.rewards = self._array("rewards", ()) if has_rewards else np.zeros(self.count)

        stops = np.union1d(np.flatnonzero(self.terminated | truncated) + 1, [self.count])
        starts = np.concatenate([[0], stops[:-1]])
        if not has_next:
            stops = stops - ~self.terminated[stops - 1]
        self.spans = [(number, *span) for number, span in enumerate(zip(starts, stops)) if span[0] < span[1]]
        self.total_episodes = len(self.spans)
        self.total_steps = sum(stop - start for _, start, stop in self.spans)

    def _read(self) -> dict[str, np.ndarray]:
        try:
            with zipfile.ZipFile(self.file), np.load(self.file, allow_pickle=False) as archive:
                arrays = {name.replace("/", "."): archive[name] for name in archive}
        except OSError as error:
            raise InputError(f"cannot read dataset {self.file}: {error.strerror or error}.") from None
        except (ValueError, EOFError, zipfile.BadZipFile):
            raise self._error("it is not a file of numeric arrays. Write it with numpy.savez") from None
        for name, others in _FLAGS.items():
            for other in arrays.keys() & others:
                arrays.setdefault(name, arrays[other])
        if len(lengths := {np.shape(array)[:1]: name for name, array in arrays.items() if np.ndim(array)}) > 1:
            (first, one), (second, other), *_ = lengths.items()
            raise self._error(f"{one} has {first[0]} rows, and {other} has {second[0]}. Give one row for each step")
        if lengths.keys() <= {(0,)}:
            raise self._error("it has no steps")
        return arrays

    def _error(self, problem: str) -> InputError:
        return InputError(f"dataset {self.file}: {problem}.")

    def _array(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Return the array of this name as [steps, *shape]. It may have or lack axes of length 1."""
        if name not in self.arrays or not np.ndim(self.arrays[name]):
            raise self._error(f"it has no array {name}. {suggest(name, list(self.arrays))}".rstrip("."))
        array = self.arrays[name]
        if array.dtype.kind not in "biuf":
            raise self._error(f"{name} holds {array.dtype}, and should hold numbers")
        if [size for size in array.shape[1:] if size != 1] != [size for size in shape if size != 1]:
            raise self._error(f"{name} has the shape {array.shape}, but the env needs {(len(array), *shape)}")
        if not (is_finite := np.isfinite(array).reshape(len(array), -1).all(1)).all():
            raise self._error(f"{name} is not finite in row {is_finite.argmin()}. Fix or drop that row")
        return array.reshape(len(array), *shape)

    def _flag(self, name: str) -> np.ndarray:
        if name not in self.arrays:
            raise self._error(f"it has no array {name}. Give both terminated and truncated, as the env's step does")
        return self._array(name, ()).astype(bool)

    def _parts(self, root: str, space: gym.Space) -> list[np.ndarray]:
        parts = []
        for path, part in leaves(space):
            array = self._array(name := dotted(root, path), part.shape)
            parts.append(array.astype(part.dtype))
            if part.dtype.kind != "f" and (parts[-1] != array).any():
                raise self._error(f"{name} holds {array[parts[-1] != array][0]}, but the env's are {part.dtype}")
        return parts

    def iterate_episodes(self) -> Iterator[Episode]:
        for number, start, stop in self.spans:
            steps = slice(start, stop)
            terminated = self.terminated[steps]
            if self.next_observations:
                finals = [part[stop - 1] for part in self.next_observations]
            else:  # nothing follows a termination, so its last observation is repeated
                finals = [part[stop - terminated[-1]] for part in self.observations]
            observations = (np.concatenate([part[steps], [last]]) for part, last in zip(self.observations, finals))
            actions = None
            if self.actions and self.action_space is not None:
                actions = assemble(self.action_space, (part[steps] for part in self.actions))
            infos = {
                name.removeprefix(INFOS): row[steps] for name, row in self.arrays.items() if name.startswith(INFOS)
            }
            truncated = (np.arange(start, stop) == stop - 1) & ~terminated
            observation = assemble(self.observation_space, observations)
            yield Episode(number, observation, actions, self.rewards[steps], terminated, truncated, infos)
