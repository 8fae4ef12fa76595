"""Joins transitions from replay and from demonstrations into one batch (Ball et al. 2023)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rltrain.data.replay.buffer import ReplayBuffer
from rltrain.data.replay.samplers import Transitions
from rltrain.maths.trees import collect_leaves, tree_map, with_leaves
from rltrain.networks.replay_encoders import HISTORY, SequenceBatch

Sampler = Callable[[Tensor, Tensor], Transitions]


@dataclass(frozen=True)
class MixedSampler:
    """Gathers the indices that a replay buffer with demonstrations has drawn. Those of the demonstrations come last."""

    replay: ReplayBuffer
    gather_own: Sampler
    gather_demonstrations: Sampler

    def __call__(self, indices: Tensor, weight: Tensor) -> Transitions:
        assert self.replay.demonstrations is not None
        count = self.replay.own_count(len(indices))
        device = self.replay.demonstrations.storage.device
        # The learner's steps are gathered last, so that the values which a reward transform logs describe them.
        shown = self.gather_demonstrations(indices[count:].to(device), weight[count:])
        own = self.gather_own(indices[:count], weight[:count])
        return _join_sequences(own, shown) if HISTORY in own.observation else _join(own, shown, torch.cat)


def _join(first: Any, second: Any, join: Callable[[tuple[Tensor, Tensor]], Tensor]) -> Any:
    return with_leaves(first, map(join, zip(collect_leaves(first, []), collect_leaves(second, []), strict=True)))


def _join_sequences(own: Transitions, shown: Transitions) -> Transitions:
    """Join two batches of [length × sequences] transitions, so that the result is ordered by step too."""
    sides = ("observation", "next_observation")
    histories: Any = [[getattr(batch, side).pop(HISTORY) for batch in (own, shown)] for side in sides]
    length = len(own.reward) // histories[0][0].action.shape[1]

    def join_steps(pair: tuple[Tensor, Tensor]) -> Tensor:
        return torch.cat([steps.unflatten(0, (length, -1)) for steps in pair], 1).flatten(0, 1)

    def join_histories(first: SequenceBatch, second: SequenceBatch) -> SequenceBatch:
        # A dataset has no idle steps, and no hidden states. Its sequences start from zeros, and rely on the burn-in.
        count = second.action.shape[1]
        zeros = tree_map(lambda state: state.new_zeros(count, *state.shape[1:]), first.state)
        state = _join(first.state, second.state or zeros, torch.cat)
        valid = None
        if first.valid is not None:
            all_valid = first.valid.new_ones(length * count)
            valid = join_steps((first.valid, all_valid if second.valid is None else second.valid))
        first, second = (history._replace(state={}, valid=None) for history in (first, second))
        return _join(first, second, lambda pair: torch.cat(pair, 1))._replace(state=state, valid=valid)

    batch = _join(own, shown, join_steps)
    for side, pair in zip(sides, histories):
        getattr(batch, side)[HISTORY] = join_histories(*pair)
    return batch
