"""Samples sequences of transitions, for recurrent networks (Kapturowski et al. 2019)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rltrain.data.replay.samplers import NStepSampler, Transitions
from rltrain.data.replay.storage import CONTINUES_EPISODE
from rltrain.maths.trees import tree_map
from rltrain.networks.replay_encoders import HISTORY, SequenceBatch

# A sequence's priority weighs its largest error by this share, and its mean error by the rest.
MAX_SHARE = 0.9


@dataclass(frozen=True)
class SequenceSampler:
    """Samples `burn_in` steps that warm up the hidden state, `length` to learn from, and n − 1 for their targets.

    A sequence continues past the end of an episode, where the hidden state is reset, so it needs no padding.
    """

    transitions: NStepSampler
    burn_in: int
    length: int

    @property
    def span(self) -> int:
        return self.burn_in + self.length + self.transitions.n_step - 1

    def __call__(self, indices: Tensor, weight: Tensor) -> Transitions:
        """Return the sequences that end at `indices` [sequences], as [length × sequences] transitions.

        The observation and the next observation each hold the `SequenceBatch` under the key `HISTORY`.
        """
        sampler = self.transitions
        storage = sampler.storage
        steps = self._steps(indices)
        learned = steps[self.burn_in :][: self.length].flatten()
        batch, further = sampler.with_further_steps(learned, weight.repeat(self.length))

        flat = steps.flatten()
        # An agent that has left starts with a fresh hidden state if it comes back.
        continues = storage.read(CONTINUES_EPISODE, steps.roll(-1, 0).flatten())
        done = ~continues[:, None] | storage.read("terminated", flat)
        stored = sampler.squeeze_agents((storage.observations(flat), storage.read("action", flat), done))
        observation, action, done = tree_map(lambda tensor: tensor.unflatten(0, steps.shape), stored)
        history = SequenceBatch(observation, action, done, sampler.squeeze_agents(storage.hidden_state(steps[0])))
        last = further.view(self.length, -1) + torch.arange(self.length, device=further.device)[:, None]

        weight = batch.weight
        if storage.num_agents == 1 and (valid := sampler.squeeze_agents(storage.valid(learned))) is not None:
            weight = weight * valid / valid.float().mean().clamp(min=1 / len(valid))
            history = history._replace(valid=valid)
        before: dict[str, Any] = {**batch.observation, HISTORY: history}
        after: dict[str, Any] = {**batch.next_observation, HISTORY: history._replace(last=last)}
        return batch._replace(observation=before, next_observation=after, weight=weight)

    def _steps(self, indices: Tensor) -> Tensor:
        """Return the sequences' indices, [span, sequences]. No sequence begins before its env's oldest step."""
        storage = self.transitions.storage
        number = storage.newest - (storage.newest - indices) % storage.capacity
        oldest = storage.oldest + number % storage.num_envs
        start = torch.maximum(number - (self.span - 1) * storage.num_envs, oldest)
        return (start + torch.arange(self.span, device=storage.device)[:, None] * storage.num_envs) % storage.capacity

    def priorities(self, error: Tensor, batch: Transitions) -> Tensor:
        """Return η max|δ| + (1 − η) mean|δ| for each sequence, from the errors δ of its transitions."""
        is_valid = (batch.weight > 0).view(self.length, -1)
        magnitude = error.view(self.length, -1).abs() * is_valid
        return MAX_SHARE * magnitude.amax(0) + (1 - MAX_SHARE) * magnitude.sum(0) / is_valid.sum(0).clamp(min=1)
