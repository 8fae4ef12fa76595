"""Plays whole episodes on a batch of envs, with any actor."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
import torch

from rltrain.collection.actor import Actor, RandomActor
from rltrain.collection.collector import Collector
from rltrain.envs.vector import Episode, VectorEnv
from rltrain.seeding import derive_seed
from rltrain.system.cudnn import as_in_training
from rltrain.system.global_random import global_randomness


def run_episodes(
    actor: Actor,
    envs: VectorEnv,
    seed: int,
    episodes: int,
    deterministic: bool,
    total_steps: int,
    give_up_at: int | None = None,
) -> list[Episode]:
    """Play the task that a curriculum reaches at `total_steps`. Stop early if an episode lasts `give_up_at` steps."""
    with global_randomness(seed), torch.no_grad(), as_in_training(actor.acting_device):
        envs.set_progress(total_steps, total_steps)
        collector = Collector(actor, envs, seed, deterministic=deterministic)
        collector.restart()
        return _take_shares(_episodes_by_step(collector), envs.num_envs, episodes, give_up_at)


def run_random_episodes(envs: VectorEnv, seed: int, episodes: int, total_steps: int, budget: int) -> list[Episode]:
    """Take uniformly random legal actions. If `budget` env steps run out, there are fewer episodes, or none."""
    playing = min(envs.num_envs, episodes)
    with global_randomness(seed):
        envs.set_progress(total_steps, total_steps)
        collector = Collector(RandomActor(envs.spaces, derive_seed(seed, "acting")), envs, seed, deterministic=True)
        collector.reset_envs(derive_seed(seed, "envs"))
        played = _take_shares(islice(_episodes_by_step(collector), budget // playing), envs.num_envs, episodes)
    if len(played) == episodes:
        return played
    # Every env keeps as many episodes as the slowest has finished. Otherwise short episodes would be favoured.
    finished = Counter(episode.env for episode in played)
    rounds = min(finished[env] for env in range(playing))
    return _take_shares([played], playing, rounds * playing)


def _episodes_by_step(collector: Collector) -> Iterator[Sequence[Episode]]:
    """Step the envs without end, and yield the episodes that each step finishes."""
    while True:
        for noise in collector.draw_noise(collector.actor.noise_steps):
            collector.step(noise)
            collector.envs.take_log()
            yield collector.take_episodes()


def _take_shares(
    steps: Iterable[Sequence[Episode]], num_envs: int, episodes: int, give_up_at: int | None = None
) -> list[Episode]:
    """Take a fixed share of the episodes from each env. Taking the first to finish would favour the short ones."""
    owed = [len(share) for share in np.array_split(range(episodes), num_envs)]
    played: list[Episode] = []
    for ended in steps:
        for episode in ended:
            if owed[episode.env]:
                owed[episode.env] -= 1
                played.append(episode)
                if len(played) == episodes or episode.length == give_up_at:
                    return played
    return played
