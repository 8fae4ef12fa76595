"""Plays whole episodes on a batch of envs, with any actor.

Of N envs, env j plays the episodes numbered j, j + N, j + 2N and so on. Taking the first to finish would favour short
episodes. A single env is seeded for each episode by its number, so every policy meets the same ones, whatever N is.
A simulator has one seed for all its envs, so it is reset for each round of N episodes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from rltrain.collection.actor import Actor, RandomActor
from rltrain.collection.collector import Collector
from rltrain.envs.batched.vector import BatchedEnvs
from rltrain.envs.vector import Episode, Step, VectorEnv
from rltrain.seeding import derive_env_seed, derive_seed
from rltrain.system.cudnn import as_in_training
from rltrain.system.global_random import global_randomness

# It is called after each step with the observation, the env's action, the step, and the episodes that count.
Watcher = Callable[[Any, Any, Step, Sequence[Episode]], None]


@dataclass(frozen=True)
class Match:
    """The episodes to play, and how."""

    seed: int
    episodes: int
    total_steps: int  # the envs play the task that a curriculum reaches at this step
    deterministic: bool = True
    budget: int | None = None  # if these env steps run out, there are fewer episodes, or none
    give_up_at: int | None = None  # an episode of this length ends the whole match
    watcher: Watcher | None = None


def run_episodes(actor: Actor, envs: VectorEnv, match: Match) -> list[Episode]:
    """Return the episodes in the order of their numbers."""
    with global_randomness(match.seed), torch.no_grad(), as_in_training(actor.acting_device):
        envs.set_progress(match.total_steps, match.total_steps)
        collector = Collector(actor, envs, match.seed, deterministic=match.deterministic)
        steps = match.budget and match.budget // min(_width(envs), match.episodes)
        played: dict[int, Episode] = {}
        for ended in islice(_episodes_by_step(collector, match), steps):
            played |= ended
            if any(episode.length == match.give_up_at for episode in ended.values()):
                return list(played.values())
    # Only whole rounds count. Otherwise a budget that ran out would favour short episodes.
    missing = next((number for number in range(match.episodes) if number not in played), None)
    count = match.episodes if missing is None else missing - missing % _width(envs)
    return [played[number] for number in range(count)]


def episode_seeds(envs: VectorEnv, seed: int, episodes: int) -> list[int | None]:
    """Return the seed that `reset` got for each episode, or None for a simulator that has no `reset`."""
    if isinstance(envs, BatchedEnvs) and not envs.simulator.can_reset:
        return [None] * episodes
    width = _width(envs) if isinstance(envs, BatchedEnvs) else 1
    return [derive_env_seed(_env_seed(seed), number // width) for number in range(episodes)]


def _env_seed(seed: int) -> int:
    return derive_seed(seed, "envs")


def _width(envs: VectorEnv) -> int:
    """Return how many episodes are played at once. All of a simulator's envs get the same scenario, so one counts."""
    return 1 if isinstance(envs, BatchedEnvs) and envs.factory.scenarios else envs.num_envs


def _episodes_by_step(collector: Collector, match: Match) -> Iterator[dict[int, Episode]]:
    """Step the envs until all the episodes have ended, and yield those that each step finishes, by their numbers."""
    envs = collector.envs
    width = _width(envs)
    has_rounds = isinstance(envs, BatchedEnvs) and envs.simulator.can_reset
    per_round = width if has_rounds else match.episodes
    for number in range(math.ceil(match.episodes / per_round)):
        if isinstance(envs, BatchedEnvs):
            collector.begin_with(envs.begin_round(_env_seed(match.seed), number))
        else:
            collector.reset_envs(_env_seed(match.seed))
        numbers = range(number * per_round, min(match.episodes, (number + 1) * per_round))
        yield from _play_round(collector, [list(numbers[env::width])[::-1] for env in range(width)], match.watcher)


def _play_round(collector: Collector, owed: list[list[int]], watcher: Watcher | None) -> Iterator[dict[int, Episode]]:
    """Play until each env has finished the episodes that it owes. Their numbers are listed from last to first."""
    remaining = sum(map(len, owed))
    actor = collector.actor
    beginning = list(range(len(owed)))
    while True:
        for noise in collector.draw_noise(actor.noise_steps):
            if isinstance(actor, RandomActor) and not isinstance(collector.envs, BatchedEnvs):
                for env in filter(owed.__getitem__, beginning):
                    actor.begin_episode(env, owed[env][-1])
            observation = collector.observation
            action, step = collector.step(noise)
            collector.envs.take_log()
            episodes = (episode for episode in collector.take_episodes() if episode.env < len(owed))
            ended = {owed[episode.env].pop(): episode for episode in episodes if owed[episode.env]}
            beginning = [episode.env for episode in ended.values()]
            if watcher:
                watcher(observation, actor.env_action(action), step, list(ended.values()))
            yield ended
            if not (remaining := remaining - len(ended)):
                return
