"""Shifts images at random by a few pixels, as DrQ does (Kostrikov et al. 2021)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from rltrain.algorithms.base import Algorithm
from rltrain.data.replay.samplers import Transitions
from rltrain.networks.replay_encoders import HISTORY
from rltrain.spaces.agents import Spaces

# This is a prime, so that a batch's offsets do not repeat those of an earlier batch for as long as possible.
TABLE_SIZE = 65_521


def picture_fields(spaces: Spaces) -> list[str]:
    """Return the fields that hold images. A grid is never shifted, since each of its cells has a meaning."""
    return [part.field for part in spaces.images if part.kind == "image"]


def shifted(images: Tensor, offsets: Tensor, padding: int) -> Tensor:
    """Pad `images` [..., channels, height, width] by repeating their edges, and crop them at `offsets` [..., 2]."""
    height, width = images.shape[-2:]
    padded = F.pad(images.flatten(0, -4), (padding,) * 4, mode="replicate")
    crops = padded.unfold(2, height, 1).unfold(3, width, 1)  # [images, channels, top, left, height, width]
    top, left = offsets.expand(*images.shape[:-3], 2).reshape(-1, 2).unbind(1)
    return crops[torch.arange(len(crops), device=images.device), :, top, left].reshape(images.shape)


class RandomShift:
    """Gives each image its own offset. A stack of frames has one offset, and so has a recurrent network's sequence."""

    def __init__(self, algorithm: Algorithm, padding: int) -> None:
        self.fields = picture_fields(algorithm.spaces)
        self.padding = padding
        # A compiled loss cannot draw random numbers, so offsets are read in turn from a table that the seed decides.
        self.table = torch.randint(2 * padding + 1, (TABLE_SIZE, 2), device="cpu").to(algorithm.context.device)
        self.position = algorithm.keep("shift_position", torch.zeros((), dtype=torch.int64))

    def next_offsets(self, shape: torch.Size) -> Tensor:
        """Return offsets [*shape, 2], from 0 to twice the padding."""
        rows = (self.position + torch.arange(shape.numel(), device=self.table.device)) % TABLE_SIZE
        self.position.add_(shape.numel())
        return self.table[rows].view(*shape, 2)

    def of_steps(self, observation: dict[str, Any]) -> dict[str, Any]:
        """Shift observations [batch, ...], along with the sequences that they come from, if any."""
        if HISTORY not in observation:
            return self._of_fields(observation, first_axis=0)
        history = observation[HISTORY]
        steps, sequences = dict(observation), dict(history.observation)
        for field in self.fields:
            offsets = self.next_offsets(sequences[field].shape[1:-3])
            sequences[field] = shifted(sequences[field], offsets, self.padding)
            steps[field] = shifted(steps[field].unflatten(0, (-1, len(offsets))), offsets, self.padding).flatten(0, 1)
        return steps | {HISTORY: history._replace(observation=sequences)}

    def of_sequences(self, observation: dict[str, Any]) -> dict[str, Any]:
        """Shift observations [steps, sequences, ...]."""
        return self._of_fields(observation, first_axis=1)

    def _of_fields(self, observation: dict[str, Any], first_axis: int) -> dict[str, Any]:
        images = {field: observation[field] for field in self.fields}
        return observation | {
            field: shifted(image, self.next_offsets(image.shape[first_axis:-3]), self.padding)
            for field, image in images.items()
        }

    def __call__(self, batch: Any) -> Any:
        """Shift a batch of steps. The next observations, if it has any, get offsets of their own."""
        batch = batch._replace(observation=self.of_steps(batch.observation))
        if isinstance(batch, Transitions):
            batch = batch._replace(next_observation=self.of_steps(batch.next_observation))
        return batch
