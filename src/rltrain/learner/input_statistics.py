"""Updates the running statistics that an algorithm's networks read, before and after each update."""

from rltrain.algorithms.base import Algorithm
from rltrain.data.datasets.statistics import fit_normalizers
from rltrain.data.hindsight.goal_steps import ACHIEVED, DESIRED
from rltrain.data.rollout import Rollout
from rltrain.maths.trees import Tensors, tree_map
from rltrain.networks.custom_encoder import CustomEncoder

BATCH_SIZE = 256


class InputStatistics:
    """Updates the observation and reward normalisers, and any batch norm in a user's encoder."""

    def __init__(self, algorithm: Algorithm) -> None:
        self.algorithm = algorithm
        self.ranks = algorithm.context.ranks
        self.is_online = not algorithm.settings.is_offline  # an offline one fits its normalisers to its dataset
        encoders = [module for module in algorithm.modules() if isinstance(module, CustomEncoder)]
        self.batch_norm_encoders = [encoder for encoder in encoders if encoder.batch_norm_layers()]
        self.is_first_update = True
        self.fitted_before_update = False

    def before_update(self, rollout: Rollout) -> None:
        algorithm = self.algorithm
        if not self.is_online:
            return
        if algorithm.steps == 0:
            self._begin_run(rollout)
        if algorithm.normalize_reward.moments:
            algorithm.normalize_reward.update(rollout.reward, rollout.done, rollout.valid, self.ranks)
        # Without statistics, normalised observations are all zeros, so the first update needs them beforehand.
        self.fitted_before_update = self.is_first_update and algorithm.normalize_observation.is_empty()
        self.is_first_update = False
        if self.fitted_before_update:
            self._fit_observations(rollout)

    def _begin_run(self, rollout: Rollout) -> None:
        """Drop stale reward statistics that came from init_from, and add those of a dataset that will be replayed."""
        algorithm = self.algorithm
        if algorithm.normalize_reward.moments:
            algorithm.normalize_reward.restart_if_far_too_large(self.ranks.max(rollout.reward.abs().amax()))
        if algorithm.dataset and algorithm.replay and algorithm.dataset in algorithm.replay.storages():
            fit_normalizers(algorithm.dataset, algorithm.normalize_observation, algorithm.normalize_reward, self.ranks)

    def after_update(self, rollout: Rollout) -> None:
        """Fit the observations only now, so that the update normalised them exactly as the acting policy did."""
        if self.is_online and not self.fitted_before_update:
            self._fit_observations(rollout)
        for encoder in self.batch_norm_encoders:
            encoder.update_batch_norm(self._sample(rollout), self.ranks)

    def _fit_observations(self, rollout: Rollout) -> None:
        normalizer = self.algorithm.normalize_observation
        normalizer.update(rollout.observation, rollout.valid, self.ranks)
        if self.algorithm.context.goals:  # hindsight replaces desired goals with achieved ones
            relabelled = rollout.observation | {DESIRED: rollout.next_observation[ACHIEVED]}
            normalizer.update(relabelled, rollout.valid, self.ranks)

    def _sample(self, rollout: Rollout) -> Tensors:
        """Return evenly spaced observations from the algorithm's training data, as [batch, agents, ...]."""
        replay = self.algorithm.replay
        storage = (replay and replay.storage) if self.is_online else self.algorithm.dataset
        if storage:
            stride = len(storage) // BATCH_SIZE + 1
            return storage.observations(storage.indices(storage.oldest, storage.written, stride))
        stride = rollout.reward.shape[:2].numel() // BATCH_SIZE + 1
        return tree_map(lambda tensor: tensor.flatten(0, 1)[::stride], rollout.observation)
