"""Keeps the running statistics that an algorithm's networks read up to date, around each update."""

from rltrain.algorithms.base import Algorithm
from rltrain.data.hindsight.goal_steps import ACHIEVED, DESIRED
from rltrain.data.rollout import Rollout
from rltrain.maths.trees import Tensors, tree_map
from rltrain.networks.batch_statistics import BatchStatistics

BATCH_SIZE = 256


class InputStatistics:
    """They are those of both normalisers, and of any batch norm in a user's encoder."""

    def __init__(self, algorithm: Algorithm) -> None:
        self.algorithm = algorithm
        self.ranks = algorithm.context.ranks
        self.is_online = not algorithm.settings.is_offline  # or else its normalisers are fitted to its dataset
        self.batch_statistics = BatchStatistics(algorithm)
        self.may_be_empty = True
        self.has_seen_rollout = False

    def before_update(self, rollout: Rollout) -> None:
        algorithm = self.algorithm
        if not self.is_online:
            return
        if algorithm.normalize_reward.moments:
            if algorithm.steps == 0:  # so any statistics have come from init_from
                algorithm.normalize_reward.restart_if_far_too_large(self.ranks.max(rollout.reward.abs().amax()))
            algorithm.normalize_reward.update(rollout.reward, rollout.done, rollout.valid, self.ranks)
        # Without statistics the policy saw only zeros, and there would be nothing to learn from those.
        self.has_seen_rollout = self.may_be_empty and algorithm.normalize_observation.is_empty()
        self.may_be_empty = False
        if self.has_seen_rollout:
            self._fit_observations(rollout)

    def after_update(self, rollout: Rollout) -> None:
        """Observations count only now, so that the update saw them exactly as the policy did when it acted."""
        if self.is_online and not self.has_seen_rollout:
            self._fit_observations(rollout)
        if self.batch_statistics.layers:
            self.batch_statistics.update(self._sample(rollout), self.ranks)

    def _fit_observations(self, rollout: Rollout) -> None:
        normalizer = self.algorithm.normalize_observation
        normalizer.update(rollout.observation, rollout.valid, self.ranks)
        if self.algorithm.context.goals:  # hindsight shows the networks achieved goals in the place of desired ones
            relabelled = rollout.observation | {DESIRED: rollout.next_observation[ACHIEVED]}
            normalizer.update(relabelled, rollout.valid, self.ranks)

    def _sample(self, rollout: Rollout) -> Tensors:
        """Evenly spaced observations of those that the algorithm learns from: [batch, agents, ...]."""
        replay = self.algorithm.replay
        storage = (replay and replay.storage) if self.is_online else self.algorithm.dataset
        if storage:
            stride = len(storage) // BATCH_SIZE + 1
            return storage.observations(storage.indices(storage.oldest, storage.written, stride))
        stride = rollout.reward.shape[:2].numel() // BATCH_SIZE + 1
        return tree_map(lambda tensor: tensor.flatten(0, 1)[::stride], rollout.observation)
