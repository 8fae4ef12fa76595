"""Has each policy play every other one in all the seats of a game, for `rltrain eval`."""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, permutations

import numpy as np
import torch

from rltrain.config.settings import SELF
from rltrain.envs.backends.sync import SyncEnvs
from rltrain.evaluation.contest import Contest
from rltrain.evaluation.episodes import episode_seeds
from rltrain.evaluation.evaluator import Evaluator, film
from rltrain.games.matches import Duel, Lineup, play_games
from rltrain.games.players import player_for
from rltrain.games.ratings import fit_ratings, rating_samples, scores_of
from rltrain.policies.named import NamedPolicy
from rltrain.setup.plan import video_recorder_for
from rltrain.spaces.agents import Spaces


@dataclass(frozen=True)
class RoundRobin:
    names: list[str]  # the last is the random policy's
    duels: dict[tuple[int, int], Duel]  # by the indices of the player and of the opponent that fills the other seats
    spaces: Spaces
    seeds: list[int | None]  # one for each deal
    video: bytes | None

    def ratings(self) -> np.ndarray | None:
        """Return each policy's rating and the ends of its 95% interval, or None if nobody has won any game."""
        largest_margin = max(float(np.abs(duel.margins).max()) for duel in self.duels.values())
        if not largest_margin:
            return None
        scores = {}
        for first, second in combinations(range(len(self.names)), 2):
            margins = np.concatenate([self.duels[first, second].margins, -self.duels[second, first].margins], axis=1)
            scores[first, second] = scores_of(margins, largest_margin)
        known = {len(self.names) - 1: 0.0}
        bounds = np.percentile(rating_samples(scores, known), [2.5, 97.5], axis=0)
        return np.column_stack([fit_ratings(scores, known), *bounds])


def play_round_robin(contest: Contest, policies: dict[str, NamedPolicy]) -> RoundRobin:
    """Play all the pairs. The first two policies play the game that is filmed, and those that are shown."""
    task = contest.task
    scripts = tuple(policy.script for policy in policies.values() if policy.script)
    with closing(Evaluator(task, contest.spaces, contest.threads, contest.device, players=scripts)) as evaluator:
        spaces = evaluator.source.spaces
        players = [player_for(policy, task, spaces, scripts) for policy in policies.values()]
        pairs = list(permutations(range(len(players)), 2))
        if SELF in task.eval.opponents or len(players) == 1:
            pairs += [(index, index) for index in range(len(players))]
        duels: dict[tuple[int, int], Duel] = {}
        play = partial(evaluator.duel, seed=contest.seed, progress=contest.lengths)
        for first, second in pairs:
            is_mirrored = len(spaces.seats) == 2 and (second, first) in duels
            duel = Duel(duels[second, first].by_seat[::-1]) if is_mirrored else play(players[first], players[second])
            duels[first, second] = duel
        seeds = episode_seeds(evaluator.envs, contest.seed, len(duel.returns))
    lineup = Lineup([players[0], *players[:2][-1:] * (len(spaces.seats) - 1)], torch.device(contest.device))
    if contest.renders:
        with closing(SyncEnvs(replace(evaluator.factory, num_envs=1), spaces, [0], "human")) as envs:
            play_games(lineup, envs, contest.seed, 1)
    recorder = video_recorder_for(task, spaces) if task.eval.video else None
    video = film(recorder.with_players(scripts), lineup, evaluator.match(contest.seed)) if recorder else None
    return RoundRobin(list(policies), duels, spaces, seeds, video)
