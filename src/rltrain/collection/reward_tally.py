"""Adds up the rewards of training steps, whether or not their episodes end."""

from typing import Any

import numpy as np
import torch

# Rollouts are summed this many at a time, because summing each alone would slow down single-step rollouts.
MAX_PENDING = 64


class RewardTally:
    def __init__(self, total: float = 0.0, largest: float = 0.0) -> None:
        self.total = total  # since the last `take`
        self.largest = largest  # in magnitude, over the whole run
        self.pending: list[Any] = []

    def add(self, reward: Any) -> None:
        """Count one rollout's rewards, as an array or a tensor."""
        self.pending.append(reward)
        if len(self.pending) == MAX_PENDING:
            self._reduce()

    def take(self) -> tuple[float, float]:
        """Return the sum since the last call, and the largest magnitude so far."""
        total, largest = self.save()
        self.total = 0.0
        return total, largest

    def save(self) -> list[float]:
        """Return the arguments that build this tally again."""
        self._reduce()
        return [self.total, self.largest]

    def _reduce(self) -> None:
        if not (pending := self.pending):
            return
        self.pending = []
        rewards = np.array(pending) if isinstance(pending[0], np.ndarray) else torch.stack(pending).numpy(force=True)
        self.largest = max(self.largest, float(np.abs(rewards).max()))
        # Add one rollout at a time, so that the rounding does not depend on when a checkpoint was saved.
        for total in rewards.reshape(len(rewards), -1).sum(1, dtype=np.float64).tolist():
            self.total += total
