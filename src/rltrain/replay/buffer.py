"""A replay buffer: a storage, drawn from uniformly or by priority."""

from typing import Any

import torch
from torch import Tensor

from rltrain.engine.randomness import Random
from rltrain.maths.trees import copy_into
from rltrain.replay.priorities import Priorities
from rltrain.replay.ring import Chunks
from rltrain.replay.rollout import Rollout
from rltrain.replay.samplers import uniform_indices
from rltrain.replay.storage import Storage


class ReplayBuffer:
    """With a `priority_alpha`, it is prioritised. `labels` name a number for each step that is filled in later."""

    def __init__(self, storage: Storage, priority_alpha: float | None = None, labels: tuple[str, ...] = ()) -> None:
        self.storage = storage
        self.priorities = None
        if priority_alpha is not None:
            self.priorities = Priorities(storage.capacity, priority_alpha, storage.device)
        self.labels = {name: torch.zeros(storage.capacity, device=storage.device) for name in labels}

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
        # A step that has lost a frame goes before another takes its place.
        first_kept = max(oldest, storage.written - storage.capacity)
        if storage.oldest > first_kept:
            self.priorities.exclude(storage.indices(first_kept, storage.oldest))

    def sample(self, count: int, random: Random, beta: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
        """Indices and their importance weights, both [count]."""
        device = self.storage.learning_device
        if self.priorities is None:
            return uniform_indices(self.storage, count, random), torch.ones(count, device=device)
        indices = self.priorities.tree.sample(random.uniform(count).to(self.storage.device))
        return indices, self.priorities.importance_weights(indices, beta, device)

    def update_priorities(self, indices: Tensor, error: Tensor) -> None:
        if self.priorities is not None:
            self.priorities.update(indices, error)

    def _beside_storage(self) -> dict[str, Any]:
        return {"labels": self.labels, "priorities": self.priorities.state() if self.priorities else {}}

    def save(self, chunks: Chunks) -> dict[str, Any]:
        return {"storage": self.storage.save(chunks)} | self._beside_storage()

    def load(self, state: dict[str, Any], chunks: Chunks) -> None:
        self.storage.load(state["storage"], chunks)
        copy_into(self._beside_storage(), state)
