"""Transitions in sequences, for networks with a memory (Kapturowski et al. 2019)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rltrain.data.replay.samplers import NStepSampler, Transitions
from rltrain.maths.trees import tree_map
from rltrain.networks.replay_encoders import HISTORY, History

# The share of a sequence's priority that is its largest error. The rest is its mean.
MAX_SHARE = 0.9


@dataclass(frozen=True)
class SequenceSampler:
    """A sequence is `burn_in` steps that only fill the memory, `length` to learn from, and n − 1 for their targets.

    It runs on through the end of an episode, where the memory is cleared, so none needs padding.
    """

    transitions: NStepSampler
    burn_in: int
    length: int

    @property
    def span(self) -> int:
        return self.burn_in + self.length + self.transitions.n_step - 1

    def __call__(self, indices: Tensor, weight: Tensor) -> Transitions:
        """The sequences that end at `indices` [sequences], as [length × sequences] transitions.

        Both observations have the sequences' `History` under the name "history".
        """
        sampler = self.transitions
        storage = sampler.storage
        steps = self._steps(indices)
        learned = steps[self.burn_in :][: self.length].flatten()
        batch, further = sampler.with_further_steps(learned, weight.repeat(self.length))

        flat = steps.flatten()
        # An agent that has left starts afresh if it comes back.
        done = ~storage.read("follows", steps.roll(-1, 0).flatten())[:, None] | storage.read("terminated", flat)
        stored = sampler.for_learner((storage.observations(flat), storage.read("action", flat), done))
        observation, action, done = tree_map(lambda tensor: tensor.unflatten(0, steps.shape), stored)
        history = History(observation, action, done, sampler.for_learner(storage.carried(steps[0])))
        last = further.view(self.length, -1) + torch.arange(self.length, device=further.device)[:, None]

        weight = batch.weight
        if storage.num_agents == 1 and (valid := sampler.for_learner(storage.valid(learned))) is not None:
            weight = weight * valid / valid.float().mean().clamp(min=1 / len(valid))
            history = history._replace(valid=valid)
        now: dict[str, Any] = {HISTORY: history}
        then: dict[str, Any] = {HISTORY: history._replace(last=last)}
        return batch._replace(
            observation=batch.observation | now, next_observation=batch.next_observation | then, weight=weight
        )

    def _steps(self, indices: Tensor) -> Tensor:
        """[span, sequences]. One that would begin before its env's oldest step begins there instead."""
        storage = self.transitions.storage
        number = storage.newest - (storage.newest - indices) % storage.capacity
        oldest = storage.oldest + number % storage.num_envs
        start = torch.maximum(number - (self.span - 1) * storage.num_envs, oldest)
        return (start + torch.arange(self.span, device=storage.device)[:, None] * storage.num_envs) % storage.capacity

    def priorities(self, error: Tensor, batch: Transitions) -> Tensor:
        """η max|δ| + (1 − η) mean|δ| for each sequence, from the errors of its transitions."""
        is_real = (batch.weight > 0).view(self.length, -1)
        size = error.view(self.length, -1).abs() * is_real
        return MAX_SHARE * size.amax(0) + (1 - MAX_SHARE) * size.sum(0) / is_real.sum(0).clamp(min=1)
