"""Fits a run's normalisers to a whole dataset."""

import copy

from rltrain.data.replay.storage import CONTINUES_EPISODE, Storage
from rltrain.maths.normalizers import Reducer, RewardNormalizer
from rltrain.networks.inputs import ObservationNormalizer

# Observations are added to the normaliser's statistics this many at a time, which bounds memory use.
STEPS_AT_ONCE = 4096


def fit_observations(dataset: Storage, normalizer: ObservationNormalizer, ranks: Reducer) -> None:
    for indices in dataset.indices(0, len(dataset)).split(STEPS_AT_ONCE) if normalizer.by_name else ():
        normalizer.update(dataset.observations(indices), dataset.valid(indices), ranks)


def fit_normalizers(
    dataset: Storage, observations: ObservationNormalizer, rewards: RewardNormalizer, ranks: Reducer
) -> None:
    fit_observations(dataset, observations, ranks)
    if rewards.moments:
        all_indices = dataset.indices(0, len(dataset))
        reward = dataset.read("reward", all_indices)[:, None]
        done = ~dataset.read(CONTINUES_EPISODE, all_indices).roll(-1)
        # The copy shares the statistics. It has a running return of its own, since a dataset counts as one env.
        for_dataset = copy.copy(rewards)
        for_dataset.running = reward.new_zeros(reward.shape[1:])
        for_dataset.update(reward, done[:, None, None].expand_as(reward), None, ranks)
