"""Stores each frame of a stacked image once."""

import numpy as np
import torch
from torch import Tensor

from rltrain.replay.ring import Columns, Ring


class Frames(Ring):
    """A step refers to frames by their index here: `stack` for its observation, then `stack` for the next one.

    A stream is one agent of one env.
    What can be shared is found by comparing bytes, never assumed from the wrappers, so any env is stored right.
    """

    def __init__(self, capacity: int, columns: Columns, stack: int, streams: int, device: torch.device) -> None:
        super().__init__(capacity, columns, device)
        self.stack = stack
        self.frame_shape = columns["frame"][0]
        # The row numbers of each stream's newest stack; -1 before there is one.
        self.latest = np.full((streams, stack), -1)

    def add(self, observation: Tensor, next_observation: Tensor) -> np.ndarray:
        """Store one step, [streams, channels, height, width]. Returns the frames' numbers, [streams, 2 × stack]."""
        before, after = (
            images.reshape(len(images), self.stack, *self.frame_shape).to(self.columns["frame"].device)
            for images in (observation, next_observation)
        )
        continues = _equal(before, self.read(torch.from_numpy(self.latest % self.capacity))) & (self.latest[:, 0] >= 0)
        numbers = self.latest.copy()
        for stream in np.flatnonzero(~continues):
            numbers[stream] = self._append_stack(before[stream])
        shifts = _equal(before[:, 1:], after[:, :-1])
        self.latest[shifts, :-1] = numbers[shifts, 1:]
        self.latest[shifts, -1] = self.written + np.arange(shifts.sum())
        self.append({"frame": after[torch.from_numpy(shifts), -1]})
        for stream in np.flatnonzero(~shifts):
            self.latest[stream] = self._append_stack(after[stream])
        return np.concatenate([numbers, self.latest], axis=1)

    def _append_stack(self, frames: Tensor) -> np.ndarray:
        """An episode's first stack is mostly padding, which is stored once."""
        is_new = np.concatenate([[True], ~_equal(frames[1:], frames[:-1])])
        numbers = self.written + np.cumsum(is_new) - 1
        self.append({"frame": frames[torch.from_numpy(is_new)]})
        return numbers

    def read(self, indices: Tensor) -> Tensor:
        """[..., stack] to [..., stack, channels, height, width]."""
        frames = self.columns["frame"]
        return frames.index_select(0, indices.flatten().to(frames.device)).unflatten(0, indices.shape)


def _equal(first: Tensor, second: Tensor) -> np.ndarray:
    if first.device.type == "cpu":  # NumPy compares bytes several times faster
        return (first.numpy() == second.numpy()).all(axis=tuple(range(1, first.dim())))
    return (first == second).flatten(1).all(1).cpu().numpy()
