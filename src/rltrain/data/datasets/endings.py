"""Where a dataset's episodes terminate."""

from typing import NamedTuple

import torch
from torch import Tensor

from rltrain.data.replay.storage import Storage


class ExpertEndings(NamedTuple):
    indices: Tensor  # [endings]: the step of each, in the dataset
    agents: Tensor  # [endings]: the agent that terminated
    share: float  # of all the steps that agents took
    episode_length: int  # the mean, over all episodes

    def discounted_length(self, gamma: float) -> float:
        """Return γ + γ² + ..., with one term for each step of the mean episode."""
        return self.episode_length if gamma == 1 else gamma * (1 - gamma**self.episode_length) / (1 - gamma)


def find_endings(dataset: Storage) -> ExpertEndings | None:
    """Return None if no agent ever terminates."""
    columns = dataset.steps.columns
    alive = columns.get("alive", torch.ones_like(columns["terminated"]))
    indices, agents = (columns["terminated"] & alive).nonzero(as_tuple=True)
    if not len(indices):
        return None
    episodes = int((~columns["follows"]).sum())
    return ExpertEndings(indices, agents, len(indices) / int(alive.sum()), round(len(dataset) / episodes))
