"""Stores each frame of a stacked image once."""

import numpy as np
import torch
from torch import Tensor

from rltrain.replay.ring import Columns, Ring


class Frames(Ring):
    """A transition refers to frames by their place here: `stack` for its observation, then `stack` for its successor.

    What can be shared is found by comparing bytes, never assumed from the wrappers, so any env is stored right.
    """

    def __init__(self, capacity: int, columns: Columns, stack: int, num_envs: int, device: torch.device) -> None:
        super().__init__(capacity, columns, device)
        self.stack, self.frame_shape = stack, columns["frame"][0]
        # The row numbers of each env's last successor; -1 before there is one.
        self.latest = np.full((num_envs, stack), -1)

    def add(self, observation: Tensor, next_observation: Tensor) -> np.ndarray:
        """Store one step of every env. Returns the frames' row numbers, [envs, 2 × stack]."""
        before, after = (
            images.reshape(len(images), self.stack, *self.frame_shape).to(self.columns["frame"].device)
            for images in (observation, next_observation)
        )
        continues = _equal(before, self.read(torch.as_tensor(self.latest % self.capacity))) & (self.latest[:, 0] >= 0)
        numbers = self.latest.copy()
        for env in np.flatnonzero(~continues):
            numbers[env] = self._append_stack(before[env])
        shifts = _equal(before[:, 1:], after[:, :-1])
        self.latest[shifts, :-1] = numbers[shifts, 1:]
        self.latest[shifts, -1] = self.written + np.arange(shifts.sum())
        self.append({"frame": after[torch.as_tensor(shifts), -1]})
        for env in np.flatnonzero(~shifts):
            self.latest[env] = self._append_stack(after[env])
        return np.concatenate([numbers, self.latest], axis=1)

    def _append_stack(self, frames: Tensor) -> np.ndarray:
        """An episode's first stack is mostly padding, which is stored once."""
        is_new = np.concatenate([[True], ~_equal(frames[1:], frames[:-1])])
        numbers = self.written + np.cumsum(is_new) - 1
        self.append({"frame": frames[torch.as_tensor(is_new)]})
        return numbers

    def read(self, indices: Tensor) -> Tensor:
        """[batch, stack] places to [batch, stack, channels, height, width]."""
        frames = self.columns["frame"]
        return frames.index_select(0, indices.flatten().to(frames.device)).unflatten(0, indices.shape)


def _equal(first: Tensor, second: Tensor) -> np.ndarray:
    if first.device.type == "cpu":  # NumPy compares bytes several times faster
        return (first.numpy() == second.numpy()).all(axis=tuple(range(1, first.dim())))
    return (first == second).flatten(1).all(1).cpu().numpy()
