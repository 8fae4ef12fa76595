"""The base of the algorithms that learn from a dataset instead of an env. Their steps are gradient steps."""

from typing import ClassVar

from torch import Tensor

from rltrain.algorithms.base import Algorithm, Context
from rltrain.algorithms.settings import (
    AlgorithmSettings,
    Demonstrations,
)
from rltrain.data.datasets.loading import load_dataset
from rltrain.data.datasets.statistics import fit_normalizers
from rltrain.data.replay.storage import CONTINUES_EPISODE, Storage
from rltrain.data.rollout import Rollout
from rltrain.maths.trees import Tensors
from rltrain.networks.settings import NetworkSettings
from rltrain.schema import Count, key
from rltrain.spaces.agents import Spaces


class OfflineSettings(AlgorithmSettings):
    horizon: Count = key(100, "The gradient steps between checks for whether to evaluate, log or save.")
    demonstrations: Demonstrations = key(
        None, "The dataset: a local Minari id, a path, an .npz file or a list of them."
    )

    default_num_envs = 1
    is_offline = True
    trains_sequences: ClassVar[bool] = False

    def check(self, spaces: Spaces, network: NetworkSettings, num_envs: int) -> None:
        self.require_demonstrations(self.demonstrations)
        if not self.trains_sequences:
            self.refuse_recurrence(network)

    def expected_updates(self, total_steps: int, num_envs: int) -> float:
        return total_steps


class Offline(Algorithm):
    settings: OfflineSettings
    dataset: Storage

    def __init__(self, settings: OfflineSettings, context: Context) -> None:
        super().__init__(settings, context)
        if context.training and settings.demonstrations:
            self.dataset = load_dataset(
                settings.demonstrations, self.spaces, True, context.device, needs_rewards=not settings.only_imitates
            )
            fit_normalizers(self.dataset, self.normalize_observation, self.normalize_reward, context.ranks)

    def episode_of_each_step(self) -> Tensor:
        """Return each step's episode number, counted from 0, on the dataset's device."""
        return (~self.dataset.steps.columns[CONTINUES_EPISODE]).cumsum(0) - 1

    def update(self, rollout: Rollout) -> Tensors:
        """Take as many gradient steps as the rollout is long. The rollout holds no data."""
        for _ in range(len(rollout.reward)):
            self.learn()
        return {}

    def learn(self) -> None:
        raise NotImplementedError
