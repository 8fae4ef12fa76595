"""Plays whole episodes on a batch of envs, with a trained policy or a random one."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from rltrain.algorithms.base import Algorithm
from rltrain.collection.collector import Collector, on_host
from rltrain.envs.vector import Episode, VectorEnv
from rltrain.seeding import derive_seed
from rltrain.system.global_random import global_randomness


def run_episodes(
    algorithm: Algorithm,
    envs: VectorEnv,
    seed: int,
    episodes: int,
    deterministic: bool,
    total_steps: int,
    give_up_at: int | None = None,
) -> list[Episode]:
    """Play the task that a curriculum reaches at `total_steps`. An episode of `give_up_at` steps is the last."""
    with global_randomness(seed), torch.no_grad():
        envs.set_progress(total_steps, total_steps)
        collector = Collector(algorithm, envs, seed, compiled=False, deterministic=deterministic)
        collector.restart()
        return _take_shares(_policy_steps(collector), envs.num_envs, episodes, give_up_at)


def run_random_episodes(envs: VectorEnv, seed: int, episodes: int, total_steps: int, budget: int) -> list[Episode]:
    """Take uniformly random legal actions. If `budget` env steps run out, there are fewer episodes, or none."""
    playing = min(envs.num_envs, episodes)
    with global_randomness(seed):
        envs.set_progress(total_steps, total_steps)
        played = _take_shares(_random_steps(envs, seed, budget // playing), envs.num_envs, episodes)
    if len(played) == episodes:
        return played
    # Every env keeps as many as the slowest has finished, or the short episodes would be favoured.
    finished = Counter(episode.env for episode in played)
    rounds = min(finished[env] for env in range(playing))
    return _take_shares([played], playing, rounds * playing)


def _policy_steps(collector: Collector) -> Iterator[list[Episode]]:
    """Yield the episodes that each step ends."""
    while True:
        for noise in collector.draw_noise(collector.algorithm.settings.horizon):
            collector.step(noise)
            collector.envs.take_log()
            yield collector.take_episodes()


def _random_steps(envs: VectorEnv, seed: int, steps: int) -> Iterator[list[Episode]]:
    """Yield the episodes that each step ends."""
    generator = np.random.default_rng(derive_seed(seed, "acting"))
    observation = envs.reset(derive_seed(seed, "envs"))
    for _ in range(steps):
        step = envs.step(
            envs.spaces.allowed_action(on_host(observation), lambda shape: generator.uniform(-1, 1, shape))
        )
        observation = step.observation
        envs.take_log()
        yield step.episodes + envs.take_episodes()


def _take_shares(
    steps: Iterable[list[Episode]], num_envs: int, episodes: int, give_up_at: int | None = None
) -> list[Episode]:
    """Each env has a fixed share of the episodes: taking the first to finish would favour the short ones."""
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
