"""A replay buffer: a storage, drawn from uniformly or by priority."""

from typing import Any

import torch
from torch import Tensor

from rltrain.data.replay.priorities import Priorities
from rltrain.data.replay.ring import Chunks, Columns
from rltrain.data.replay.samplers import uniform_indices
from rltrain.data.replay.storage import Storage
from rltrain.data.rollout import Rollout
from rltrain.maths.trees import Tensors, copy_into
from rltrain.runtime.randomness import Random


class ReplayBuffer:
    """With a `priority_alpha`, it is prioritised. `columns` hold what the algorithm fills in after a step is stored.

    Idle steps keep their place in the storage, where every env has as many, but are never drawn.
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
        self.sampler_state: Tensors = {}  # what its sampler keeps about the steps, which is saved with them

    def add(self, rollout: Rollout, ready: bool = True) -> None:
        """Steps that are not `ready` are not drawn until they are admitted to the priorities."""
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
        # A step that has lost a frame goes before another takes its place.
        first_kept = max(oldest, storage.written - storage.capacity)
        if storage.oldest > first_kept:
            self.priorities.exclude(storage.indices(first_kept, storage.oldest))

    def sample(self, count: int, random: Random, beta: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
        """Indices and their importance weights, both [count]."""
        device = self.storage.learning_device
        if self.priorities is None:
            return uniform_indices(self.storage, count, random), torch.ones(count, device=device)
        indices = self.priorities.tree.sample(random.uniform(count))
        return indices.to(self.storage.device), self.priorities.importance_weights(indices, beta, device)

    def update_priorities(self, indices: Tensor, error: Tensor) -> None:
        if self.priorities and self.is_prioritized:
            self.priorities.update(indices, error)

    def _beside_storage(self) -> dict[str, Any]:
        state = {"labels": self.columns, "priorities": self.priorities.state() if self.priorities else {}}
        return state | ({"sampler": self.sampler_state} if self.sampler_state else {})

    def save(self, chunks: Chunks) -> dict[str, Any]:
        return {"storage": self.storage.save(chunks)} | self._beside_storage()

    def load(self, state: dict[str, Any], chunks: Chunks) -> None:
        self.storage.load(state["storage"], chunks)
        copy_into(self._beside_storage(), state)
