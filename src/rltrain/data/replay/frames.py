"""Stores each frame of a stacked image once."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.data.replay.ring import Chunks, Columns, Ring


class Frames(Ring):
    """A ring of image frames. A step holds `stack` indices for its observation, and `stack` for the next one.

    A stream is one agent of one env. Shared frames are found by comparing bytes, so this is correct for any wrappers.
    """

    def __init__(self, capacity: int, columns: Columns, stack: int, streams: int, device: torch.device) -> None:
        super().__init__(capacity, columns, device)
        self.stack = stack
        self.frame_shape = columns["frame"][0]
        # These are the frame numbers of each stream's newest stack, or -1 before it has one.
        self.latest = np.full((streams, stack), -1)
        self.newest: Tensor | None = None  # a copy of those stacks, because reading them from a device is slow
        self.numbered = 0

    def number(self, observation: Tensor, next_observation: Tensor) -> tuple[np.ndarray, Tensor]:
        """Number one step's frames, given as [streams, channels, height, width].

        Return the numbers [streams, 2 × stack] and the new frames, which the caller must `append` in order.
        """
        before = observation.reshape(len(observation), self.stack, *self.frame_shape)
        after = next_observation.reshape(before.shape)
        if self.newest is None:
            self.newest = self.read(torch.from_numpy(self.latest % self.capacity)) if self.written else before
        continues = _equal(before, self.newest.to(before.device)) & (self.latest[:, 0] >= 0)
        self.newest = after.clone()
        new: list[Tensor] = []
        numbers = self.latest.copy()
        for stream in np.flatnonzero(~continues):
            numbers[stream] = self._number_stack(before[stream], new)
        shifts = _equal(before[:, 1:], after[:, :-1])
        self.latest[shifts, :-1] = numbers[shifts, 1:]
        self.latest[shifts, -1] = self._number(after[torch.from_numpy(shifts), -1], new)
        for stream in np.flatnonzero(~shifts):
            self.latest[stream] = self._number_stack(after[stream], new)
        return np.concatenate([numbers, self.latest], axis=1), torch.cat(new)

    def _number(self, frames: Tensor, new: list[Tensor]) -> np.ndarray:
        new.append(frames)
        self.numbered += len(frames)
        return np.arange(self.numbered - len(frames), self.numbered)

    def _number_stack(self, frames: Tensor, new: list[Tensor]) -> np.ndarray:
        """Number a whole stack. Repeated frames, such as the padding at an episode's start, are stored once."""
        is_new = np.concatenate([[True], ~_equal(frames[1:], frames[:-1])])
        return self._number(frames[torch.from_numpy(is_new)], new)[np.cumsum(is_new) - 1]

    def load(self, state: dict[str, Any], chunks: Chunks) -> None:
        super().load(state, chunks)
        self.numbered = self.written
        self.newest = None

    def read(self, indices: Tensor) -> Tensor:
        """Return the frames at `indices` [..., stack], as [..., stack, channels, height, width]."""
        frames = self.columns["frame"]
        return frames.index_select(0, indices.flatten().to(frames.device)).unflatten(0, indices.shape)


def _equal(first: Tensor, second: Tensor) -> np.ndarray:
    if first.device.type == "cpu":  # NumPy compares bytes several times faster
        return (first.numpy() == second.numpy()).all(axis=tuple(range(1, first.dim())))
    return (first == second).flatten(1).all(1).cpu().numpy()
