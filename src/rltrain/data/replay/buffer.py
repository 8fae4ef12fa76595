"""A replay buffer, which samples a storage uniformly or by priority."""

from typing import Any

import torch
from torch import Tensor

from rltrain.data.replay.priorities import Priorities
from rltrain.data.replay.ring import Chunks, Columns
from rltrain.data.replay.samplers import uniform_indices
from rltrain.data.replay.storage import Storage
from rltrain.data.rollout import Rollout, Steps
from rltrain.maths.trees import Tensors, copy_into
from rltrain.runtime.randomness import Random
from rltrain.runtime.transfers import send


class ReplayBuffer:
    """Samples by priority if it has a `priority_alpha`. `columns` hold values that the algorithm fills in later.

    Idle steps are stored, so that every env has the same number of steps, but they are never sampled.
    With `demonstrations`, the last `demonstration_share` of every sample is drawn uniformly from that buffer.
    """

    def __init__(
        self,
        storage: Storage,
        priority_alpha: float | None = None,
        columns: Columns | None = None,
        has_idle_steps: bool = False,
    ) -> None:
        self.storage = storage
        self.is_prioritized = priority_alpha is not None
        self.has_idle_steps = has_idle_steps
        self.priorities = None
        if self.is_prioritized or has_idle_steps:
            # Their sums round differently on each device, so they never follow the storage to the host.
            self.priorities = Priorities(storage.capacity, priority_alpha or 0, storage.learning_device)
        self.columns = {
            name: torch.zeros(storage.capacity, *shape, dtype=dtype, device=storage.device)
            for name, (shape, dtype) in (columns or {}).items()
        }
        self.sampler_state: Tensors = {}  # the sampler's own data about the steps, which is saved with them
        self.demonstrations: ReplayBuffer | None = None
        self.demonstration_share = 0.0
        self.records_demonstrations = False  # if so, they are the first steps that are added, and not a dataset

    @property
    def wants_demonstrations(self) -> bool:
        """Whether the next rollout will be kept as a demonstration too."""
        if not (self.records_demonstrations and self.demonstrations):
            return False
        return self.demonstrations.storage.written < self.demonstrations.storage.capacity

    def storages(self) -> list[Storage]:
        return [self.storage, self.demonstrations.storage] if self.demonstrations else [self.storage]

    def add(self, rollout: Rollout, ready: bool = True) -> None:
        """Store a rollout. Unless it is `ready`, its steps are not sampled until `priorities.admit` is called."""
        if self.demonstrations and self.wants_demonstrations:
            self.demonstrations.add(rollout)
        storage = self.storage
        first = storage.written
        oldest = storage.oldest
        storage.add(rollout)
        if self.priorities is None:
            return
        new = storage.indices(first, storage.written)
        if ready:
            self.priorities.admit(new)
        else:
            self.priorities.exclude(new)
        if self.has_idle_steps and rollout.valid is not None:
            self.priorities.keep_only(new, rollout.valid.flatten())
        # A step whose image frames were overwritten is dropped before a new step takes its place.
        first_kept = max(oldest, storage.written - storage.capacity)
        if storage.oldest > first_kept:
            self.priorities.exclude(storage.indices(first_kept, storage.oldest))

    def own_count(self, count: int) -> int:
        """Return how many of `count` samples are not demonstrations. A mixed sample has at least one of each kind."""
        if self.demonstrations is None:
            return count
        return count - min(max(1, round(self.demonstration_share * count)), count - 1)

    def sample(self, count: int, random: Random, beta: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
        """Return `count` indices and their importance weights."""
        if self.demonstrations is None:
            return self._sample_own(count, random, beta)
        indices, weight = self._sample_own(self.own_count(count), random, beta)
        shown, ones = self.demonstrations.sample(count - len(indices), random)
        # Demonstrations get the mean importance weight, so that priorities do not change their share of the loss.
        return torch.cat([indices, shown.to(indices.device)]), torch.cat([weight, ones * weight.mean()])

    def _sample_own(self, count: int, random: Random, beta: Tensor | float) -> tuple[Tensor, Tensor]:
        device = self.storage.learning_device
        if self.priorities is None:
            return uniform_indices(self.storage, count, random), torch.ones(count, device=device)
        indices = self.priorities.tree.sample(random.uniform(count))
        return indices.to(self.storage.device), self.priorities.importance_weights(indices, beta, device)

    def uniform_steps(self, count: int, random: Random) -> Steps:
        """Draw steps [1, count, agents, ...] with no regard to their priorities. An idle one is not valid."""
        indices = uniform_indices(self.storage, count, random)[None]
        steps = self.storage.gather(indices)
        if self.priorities is None or not self.has_idle_steps:
            return steps
        return steps._replace(valid=send(self.priorities.tree[indices][..., None] > 0, self.storage.learning_device))

    def update_priorities(self, indices: Tensor, error: Tensor) -> None:
        if self.priorities and self.is_prioritized:
            count = self.own_count(len(indices))
            self.priorities.update(indices[:count], error[:count])

    def _sampling_state(self) -> dict[str, Any]:
        state = {"labels": self.columns, "priorities": self.priorities.state() if self.priorities else {}}
        return state | ({"sampler": self.sampler_state} if self.sampler_state else {})

    def save(self, chunks: Chunks) -> dict[str, Any]:
        state = {"storage": self.storage.save(chunks)} | self._sampling_state()
        if self.demonstrations and self.records_demonstrations:
            state["demonstrations"] = self.demonstrations.save(chunks)
        return state

    def load(self, state: dict[str, Any], chunks: Chunks) -> None:
        self.storage.load(state["storage"], chunks)
        copy_into(self._sampling_state(), state)
        if self.demonstrations and self.records_demonstrations and "demonstrations" in state:
            self.demonstrations.load(state["demonstrations"], chunks)


def saved_chunks(state: dict[str, Any] | None) -> list[str]:
    """Return the names of the chunks that a `ReplayBuffer`'s saved state needs."""
    if not state:
        return []
    own = [name for ring in state["storage"]["rings"].values() for _, _, name in ring["chunks"]]
    return own + saved_chunks(state.get("demonstrations"))
