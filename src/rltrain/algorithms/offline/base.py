"""What BC and IQL share: a dataset in place of the env. A step is one gradient step."""

from torch import Tensor

from rltrain.algorithms.base import Algorithm, Context
from rltrain.algorithms.settings import (
    AlgorithmSettings,
    Demonstrations,
)
from rltrain.data.datasets.loading import load_dataset
from rltrain.data.replay.storage import Storage
from rltrain.data.rollout import Rollout
from rltrain.maths.trees import Tensors
from rltrain.networks.settings import NetworkSettings
from rltrain.schema import Count, key
from rltrain.spaces.agents import Spaces

# Observations go into the normaliser's statistics this many at a time, which bounds the memory.
STEPS_AT_ONCE = 4096


class OfflineSettings(AlgorithmSettings):
    horizon: Count = key(100, "The gradient steps between checks for whether to evaluate, log or save.")
    demonstrations: Demonstrations = key(None, "The Minari dataset, as a local id, a path or a list of them.")

    default_num_envs = 1
    is_offline = True

    def check(self, spaces: Spaces, network: NetworkSettings, num_envs: int) -> None:
        self.require_demonstrations(self.demonstrations)
        self.refuse_recurrence(network)

    def default_layers(self, has_cnn: bool) -> tuple[list[int], str]:
        return [512] if has_cnn else [256, 256], "relu"

    def expected_updates(self, total_steps: int, num_envs: int) -> float:
        return total_steps


class Offline(Algorithm):
    settings: OfflineSettings
    dataset: Storage

    def __init__(self, settings: OfflineSettings, context: Context) -> None:
        super().__init__(settings, context)
        if context.training and settings.demonstrations:
            self.dataset = load_dataset(settings.demonstrations, self.spaces, True, context.device)
            self.fit_normalizers()

    def fit_normalizers(self) -> None:
        """Once, on the whole dataset."""
        dataset = self.dataset
        ranks = self.context.ranks
        every = dataset.indices(0, len(dataset))
        for indices in every.split(STEPS_AT_ONCE) if self.normalize_observation.by_name else ():
            self.normalize_observation.update(dataset.observations(indices), dataset.valid(indices), ranks)
        if self.normalize_reward.moments:
            reward = dataset.read("reward", every)[:, None]
            done = ~dataset.read("follows", every).roll(-1)
            self.normalize_reward.update(reward, done[:, None, None].expand_as(reward), None, ranks)

    def episode_of_each_step(self) -> Tensor:
        """[steps], counted from 0, on the dataset's device."""
        return (~self.dataset.steps.columns["follows"]).cumsum(0) - 1

    def update(self, rollout: Rollout) -> Tensors:
        """The rollout is empty: it only says how many steps to take."""
        for _ in range(len(rollout.reward)):
            self.learn()
        return {}

    def learn(self) -> None:
        raise NotImplementedError
