"""Finds the steps at which a dataset's episodes terminate."""

from typing import NamedTuple

import torch
from torch import Tensor

from rltrain.data.replay.storage import CONTINUES_EPISODE, Storage


class ExpertEndings(NamedTuple):
    indices: Tensor  # [endings]: the index in the dataset of each terminating step
    agents: Tensor  # [endings]: the agent that terminated
    share: float  # the share of all agent steps that terminate
    episode_length: int  # the mean, over all episodes

    def discounted_length(self, gamma: float) -> float:
        """Return γ + γ² + ..., with one term for each step of the mean episode."""
        return self.episode_length if gamma == 1 else gamma * (1 - gamma**self.episode_length) / (1 - gamma)


def find_endings(dataset: Storage) -> ExpertEndings | None:
    """Return the dataset's terminations, or None if no agent ever terminates."""
    columns = dataset.steps.columns
    valid = columns.get(dataset.validity_column, torch.ones_like(columns["terminated"]))
    indices, agents = (columns["terminated"] & valid).nonzero(as_tuple=True)
    if not len(indices):
        return None
    episodes = int((~columns[CONTINUES_EPISODE]).sum())
    return ExpertEndings(indices, agents, len(indices) / int(valid.sum()), round(len(dataset) / episodes))
