"""Evaluates a run's policy in a game: against each opponent in every seat, and by a rating."""

from functools import partial

import numpy as np

from rltrain.algorithms.base import Algorithm
from rltrain.config.settings import PAST, RATING, SELF
from rltrain.evaluation.evaluator import film
from rltrain.evaluation.measures import MissingMeasures, episode_metrics
from rltrain.evaluation.scorer import build_evaluator
from rltrain.evaluation.videos import save_video
from rltrain.games.matches import Duel, Lineup
from rltrain.games.players import NetworkPlayer, Player, Snapshot, player_for, weights_of
from rltrain.games.ratings import fit_ratings, scores_of
from rltrain.policies.named import RANDOM, open_policy, policy_names
from rltrain.progress import Progress
from rltrain.runs.folder import RunFolder
from rltrain.runs.metrics import Row
from rltrain.seeding import derive_seed
from rltrain.setup.plan import Plan

# The ladder holds the policies of this many earlier evaluations: the highest rated, and the latest others.
LADDER_SIZE = 4


class GameScorer:
    def __init__(self, plan: Plan, algorithm: Algorithm, folder: RunFolder, missing: MissingMeasures) -> None:
        self.plan = plan
        self.folder = folder
        self.missing = missing
        settings = plan.settings
        self.seed = derive_seed(settings.eval.seed, "evaluation")
        # A greedy player can be exploited wherever the best strategy is mixed, so one that has learned a mix plays it.
        self.deterministic = settings.eval.is_deterministic(not plan.algo.learns_probabilities)
        self.player = NetworkPlayer(algorithm, self.deterministic)
        self.is_rated = PAST in settings.eval.opponents or settings.eval.metric == RATING
        self.snapshot = Snapshot(settings, algorithm, self.deterministic) if self.is_rated else None

        self.scored = [text for text in settings.eval.opponents if text != PAST] or [RANDOM]
        # A rating needs games against `random`, but they count toward the mean return only if it was named.
        self.opponents = list(dict.fromkeys([*self.scored, *[RANDOM][: self.is_rated]]))
        self.baselines = list(dict.fromkeys([*settings.eval.baselines, *[RANDOM][: settings.env.replay_actions]]))
        texts = [text for text in dict.fromkeys([*self.opponents, *self.baselines]) if text != SELF]
        self.names = {SELF: SELF} | dict(zip(texts, policy_names(texts)))
        policies = [open_policy(text, str(plan.device)) for text in texts]
        self.scripts = tuple(policy.script for policy in policies if policy.script)
        self.players = {each.text: player_for(each, settings, plan.spaces, self.scripts) for each in policies}
        self.evaluator = build_evaluator(plan, self.scripts)

    def evaluate(self, progress: Progress) -> Row:
        """Evaluate, and return the row to log. The ladder changes last, since a signal may interrupt."""
        duels = self._play_opponents(self.player, progress)
        row = self._metrics("eval", duels)
        episodes = [episode for duel in duels.values() for episode in duel.episodes()]
        self.missing.notice(episodes, [*row, f"eval/{RATING}"], self.evaluator.envs.info_names)
        for text in self.baselines:
            if text not in progress.baselines:
                progress.baselines[text] = self._metrics("", self._play_opponents(self.players[text], progress))
            row |= {f"baseline/{self.names[text]}{tag}": value for tag, value in progress.baselines[text].items()}
        self._film(progress)
        if self.is_rated:
            row |= self._rate(duels[RANDOM], progress)
        progress.deterministic = self.deterministic
        return row

    def _play_opponents(self, player: Player, progress: Progress) -> dict[str, Duel]:
        return {
            text: self.evaluator.duel(player, self.players.get(text, player), self.seed, progress)
            for text in self.opponents
        }

    def _metrics(self, prefix: str, duels: dict[str, Duel]) -> Row:
        """Return the metrics of the games that count toward the score, and those against each opponent."""
        spaces = self.plan.spaces
        scored = [duels[text] for text in self.scored]
        row = episode_metrics(prefix, [episode for duel in scored for episode in duel.episodes()], spaces)
        by_seat = np.concatenate([duel.returns for duel in scored]).mean(axis=0)
        row |= {f"{prefix}/return/{seat}": float(mean) for seat, mean in zip(spaces.seats, by_seat)}
        for text, duel in duels.items():
            row |= _results(f"{prefix}/vs/{self.names[text]}", [duel])
        return row

    def _rate(self, against_random: Duel, progress: Progress) -> Row:
        """Rate the policy by its games against `random` and the ladder, and put it on the ladder.

        Earlier ratings stay as they were logged, so that all of a run's ratings are on one scale.
        """
        assert self.snapshot
        ladder = progress.ladder
        duels = []
        for rung in ladder:
            self.snapshot.load(rung["weights"], rung["steps"])
            duels.append(self.evaluator.duel(self.player, self.snapshot, self.seed, progress, share=1 / len(ladder)))
        rated = [against_random, *duels]
        largest_margin = progress.largest_margin or max(float(np.abs(duel.margins).max()) for duel in rated)
        scores = {(0, other): scores_of(duel.margins, largest_margin) for other, duel in enumerate(rated, 1)}
        known = dict(enumerate([0.0, *(rung["rating"] for rung in ladder)], 1))
        rating = float(fit_ratings(scores, known)[0])

        ladder = [*ladder, {"steps": progress.steps, "rating": rating, "weights": weights_of(self.player.algorithm)}]
        if len(ladder) > LADDER_SIZE:
            del ladder[1 if ladder[0]["rating"] == max(rung["rating"] for rung in ladder) else 0]
        progress.ladder, progress.largest_margin = ladder, largest_margin
        row = {f"eval/{RATING}": rating, f"baseline/{RANDOM}/{RATING}": 0.0}
        return row | (_results(f"eval/vs/{PAST}", duels) if duels else {})

    def _film(self, progress: Progress) -> None:
        if recorder := self.plan.video_recorder:
            opponent = self.players.get(self.opponents[0], self.player)
            lineup = Lineup([self.player, *[opponent] * (len(self.plan.spaces.seats) - 1)], self.plan.device)
            play = partial(film, recorder.with_players(self.scripts), lineup, self.evaluator.match(self.seed))
            save_video(self.folder, progress.steps, play)

    def close(self) -> None:
        self.evaluator.close()


def _results(prefix: str, duels: list[Duel]) -> Row:
    returns = np.concatenate([duel.returns for duel in duels])
    margins = np.concatenate([duel.margins for duel in duels])
    figures = {"return": returns.mean(), "win_rate": (margins > 0).mean(), "loss_rate": (margins < 0).mean()}
    return {f"{prefix}/{name}": float(figure) for name, figure in figures.items()}
