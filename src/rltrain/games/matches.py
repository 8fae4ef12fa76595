"""Plays whole games between given players, with each of them in every seat."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from rltrain.envs.vector import Episode, VectorEnv
from rltrain.errors import RunError
from rltrain.games.players import Player
from rltrain.games.seating import Seating
from rltrain.runtime.randomness import Random
from rltrain.seeding import derive_seed
from rltrain.system.cudnn import as_in_training
from rltrain.system.global_random import global_randomness

WIN_RATE = "win_rate"


@dataclass(frozen=True)
class Lineup:
    players: Sequence[Player]  # one for each seat
    device: torch.device


def margin_of(returns: Sequence[float], seat: int) -> float:
    """Return by how much a seat's return exceeds the mean of the others'. A positive margin is a win."""
    return sum(returns[seat] - other for other in returns) / (len(returns) - 1)


def play_games(lineup: Lineup, envs: VectorEnv, seed: int, count: int, give_up_at: int | None = None) -> list[Episode]:
    """Return the games in the order of their numbers, of which env j plays j, j + N and so on, as in any evaluation.

    A game of the length `give_up_at` ends the match at once.
    """
    # Each seat acts as a batch of its own, so equal players draw the same moves in every lineup and break even.
    # Otherwise one lucky seed would have a policy beat its own copy at each evaluation, and its rating would drift.
    indices = range(len(lineup.players))
    owed = [list(range(env, count, envs.num_envs))[::-1] for env in range(envs.num_envs)]
    played: dict[int, Episode] = {}
    with global_randomness(seed), torch.no_grad(), as_in_training(lineup.device):
        seating = Seating(envs, lineup.players, Random(derive_seed(seed, "acting", *indices), lineup.device))
        observation = envs.reset(derive_seed(seed, "envs"))
        seating.seat(dict.fromkeys(range(envs.num_envs), indices))
        while len(played) < count:
            step = envs.step(seating.choose(observation)[0])
            observation = step.observation
            seating.follow(step)
            seating.seat({game.env: indices for game in step.episodes})
            played |= {owed[game.env].pop(): game for game in step.episodes if owed[game.env]}
            if any(game.length == give_up_at for game in step.episodes):
                return step.episodes
    if not np.isfinite([game.returns for game in played.values()]).all():
        raise RunError("a game's reward is not finite. Find it with `rltrain check`.")
    return [played[number] for number in range(count)]


@dataclass(frozen=True)
class Duel:
    """The games of one player against an opponent that fills the other seats.

    The player takes each seat in turn, and meets the same deals in each. A deal is an episode's seed and scenario.
    """

    by_seat: list[list[Episode]]

    @cached_property
    def returns(self) -> np.ndarray:
        """The player's returns, as [deals, seats]."""
        return np.array([[game.returns[seat] for game in games] for seat, games in enumerate(self.by_seat)]).T

    @cached_property
    def margins(self) -> np.ndarray:
        return np.array(
            [[margin_of(game.returns, seat) for game in games] for seat, games in enumerate(self.by_seat)]
        ).T

    def episodes(self) -> list[Episode]:
        """Return each game as the player's own episode."""
        return [
            Episode(game.env, [own], own, game.length, game.measures | {WIN_RATE: float(margin > 0)})
            for games, returns, margins in zip(self.by_seat, self.returns.T.tolist(), self.margins.T)
            for game, own, margin in zip(games, returns, margins)
        ]
