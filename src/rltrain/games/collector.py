"""Plays training games, and gathers the moves of every seat that the learner holds into rollouts."""

from collections.abc import Iterable
from typing import Any

from rltrain.collection.collector import Collector
from rltrain.config.settings import SELF
from rltrain.data.rollout import Rollout
from rltrain.envs.vector import Episode, VectorEnv
from rltrain.games.matches import margin_of
from rltrain.games.opponents import Opponents
from rltrain.games.seating import Seating
from rltrain.games.trajectories import FreshTrajectories, WholeTrajectories
from rltrain.spaces.observations import Arrays


class GameCollector(Collector):
    """A rollout's steps are the learner's own moves, so collecting one takes however many moves that needs."""

    def __init__(self, opponents: Opponents, envs: VectorEnv, seed: int) -> None:
        learner = opponents.learner
        super().__init__(learner, envs, seed)
        self.spaces = envs.spaces
        self.state = {}  # each seat has its own, in `seating`
        self.opponents = opponents
        self.seating = Seating(envs, opponents.players, self.random)
        self.trajectories = (WholeTrajectories if learner.replay else FreshTrajectories)(learner, envs.num_envs)
        self.drawn_seats = [0] * envs.num_envs  # the seat whose return is logged for each game

    def begin_with(self, observation: Arrays) -> None:
        self._set_observation(observation)
        self._check_observation(observation)
        self.trajectories.clear()
        self.seating.clear_states()
        self.opponents.take_snapshot_if_due()
        self._seat_players(range(self.envs.num_envs))

    def _seat_players(self, envs: Iterable[int]) -> None:
        lineups = {}
        for env in envs:
            self.drawn_seats[env], lineups[env] = self.opponents.draw()
        self.seating.seat(lineups)

    def collect(self, horizon: int) -> Rollout:
        self.opponents.take_snapshot_if_due()
        self.opponents.learning_player.begin_rollout()
        while not self.trajectories.can_fill(horizon):
            actions, moves = self.seating.choose(self.observation)
            if moves:
                self.trajectories.add_moves(moves)
            step = self.step_envs(actions)
            self.observation = step.observation
            self.trajectories.add_outcomes(step)
            self.seating.follow(step)
            if step.episodes:
                self.episodes += map(self._end_game, step.episodes)
                self._seat_players(game.env for game in step.episodes)
        rollout = self.trajectories.take_rollout(horizon)
        self.rewards.add(rollout.reward.numpy(force=True))
        return rollout

    def _end_game(self, game: Episode) -> Episode:
        """Record the result, and return the game as the learner's drawn seat played it."""
        seat = self.drawn_seats[game.env]
        opponent = int(self.seating.lineups[game.env].max())
        own = game.returns[seat]
        self.opponents.record(opponent, margin := margin_of(game.returns, seat))
        measures = game.measures | {f"return/{self.spaces.agents[seat]}": own}
        if (name := self.opponents.names[opponent]) != SELF:
            measures |= {f"vs/{name}/return": own, f"vs/{name}/win_rate": float(margin > 0)}
        return Episode(game.env, [own], own, game.length, measures)

    def save(self) -> dict[str, Any]:
        games = {"seating": self.seating.save(), "trajectories": self.trajectories.save(), "seats": self.drawn_seats}
        return super().save() | {"opponents": self.opponents.save(), "games": games}

    def restore(self, saved: dict[str, Any], may_replay: bool, has_changed: bool = False) -> tuple[str | None, bool]:
        reason, must_restart = super().restore(saved, may_replay, has_changed)
        reasons = [reason, self.opponents.load(saved["opponents"])]
        if not must_restart:
            self.seating.load(saved["games"]["seating"])
            self.trajectories.load(saved["games"]["trajectories"])
            self.drawn_seats = saved["games"]["seats"]
        return " and ".join(filter(None, reasons)) or None, must_restart
