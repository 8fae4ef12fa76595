"""Samples windows of a dataset's episodes for a recurrent actor, each with the hidden state that leads into it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rltrain.data.replay.storage import CONTINUES_EPISODE, Storage
from rltrain.maths.trees import Tensors, take, tree_map
from rltrain.networks.replay_encoders import HISTORY, SequenceBatch
from rltrain.runtime.randomness import Random

# It returns the hidden state after each step of the sequences, as [steps, sequences, agents, size].
Unroll = Callable[[SequenceBatch], Tensors]


class Windows:
    """Holds some episodes, with the hidden state before each of their steps under the actor's present weights.

    So a window in the middle of a long episode starts from the state that the actor would really have there.
    """

    def __init__(self, dataset: Storage, steps: Tensor, length: int, zeros: Tensors, unroll: Unroll) -> None:
        """`steps` are the indices of whole episodes, in order. `zeros` is the first hidden state, [1, agents, size]."""
        self.dataset = dataset
        self.steps = steps
        self.length = length
        # These and all other positions count along `steps`.
        self.starts = (~dataset.steps.columns[CONTINUES_EPISODE][steps]).nonzero()[:, 0]
        self.ends = torch.cat([self.starts[1:], self.starts.new_tensor([len(steps)])])
        self.states = tree_map(lambda state: state.repeat(len(steps), 1, 1), zeros)
        for offset in range(0, int((self.ends - self.starts).max()) - 1, length):
            is_running = self.starts + offset < self.ends
            first, ends = self.starts[is_running] + offset, self.ends[is_running]
            following = first + torch.arange(1, length + 1, device=steps.device)[:, None]
            exists = following < ends
            for name, state in unroll(self._read(first, ends)).items():
                self.states[name][following[exists]] = state[exists.to(state.device)]

    def sample(self, count: int, random: Random) -> tuple[dict[str, Any], Tensor]:
        """Return observations and actions [length × count, agents, ...]. The observations hold the `HISTORY`.

        A window may overhang either end of its episode, and is then cut. So every step is equally likely.
        """
        choices = self.ends - self.starts + self.length - 1
        bounds = choices.cumsum(0)
        drawn = random.integers(0, int(bounds[-1]), count).to(bounds.device)
        episode = torch.searchsorted(bounds, drawn, right=True)
        stop = self.ends[episode] + self.length - (bounds[episode] - drawn)
        history = self._read((stop - self.length).maximum(self.starts[episode]), stop.minimum(self.ends[episode]))
        observation, action = tree_map(lambda tensor: tensor.flatten(0, 1), (history.observation, history.action))
        return {**observation, HISTORY: history}, action

    def _read(self, first: Tensor, stop: Tensor) -> SequenceBatch:
        """Return the windows from `first` up to `stop`. Shorter ones are padded with steps that are not valid."""
        dataset = self.dataset
        positions = first + torch.arange(self.length, device=first.device)[:, None]
        indices = self.steps[positions.minimum(stop - 1)].flatten()
        stored = dataset.observations(indices), dataset.read("action", indices), dataset.read("terminated", indices)
        observation, action, done = tree_map(lambda tensor: tensor.unflatten(0, positions.shape), stored)
        valid = (positions < stop).flatten().to(dataset.learning_device)
        return SequenceBatch(observation, action, done, take(self.states, first), valid=valid)


def some_episodes(dataset: Storage, among: Tensor, steps: int, random: Random) -> Tensor:
    """Return the indices of random whole episodes of `among`, which together have about this many steps, or all."""
    episode = (~dataset.steps.columns[CONTINUES_EPISODE][among]).cumsum(0) - 1
    count = int(episode[-1]) + 1
    rank = random.permutation(count).to(among.device)
    return among[rank[episode] < max(1, steps * count / len(among))]
