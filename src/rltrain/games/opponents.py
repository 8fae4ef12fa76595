"""Draws the learner's seat and opponent for each training game, and keeps the pool of snapshots."""

from typing import Any

import numpy as np

from rltrain.config.settings import PAST, SELF, RunSettings
from rltrain.games.players import LearningPlayer, Player, Snapshot, weights_of

POOL_SIZE = 10
SNAPSHOTS_PER_RUN = 40
# The learner's score against a snapshot is a running mean over about this many games.
SCORE_MEMORY = 100
# A snapshot that the learner always beats keeps this weight, so that forgetting how to beat it is noticed.
LEAST_WEIGHT = 0.01


class Opponents:
    """`players` has the learner, then the `fixed` opponents, and then the pool."""

    def __init__(self, settings: RunSettings, player: LearningPlayer, fixed: dict[str, Player], seed: int) -> None:
        self.learning_player = player
        self.learner = learner = player.algorithm
        self.seats = len(learner.spaces.seats)
        self.pool = [Snapshot(settings, learner) for _ in range(POOL_SIZE if PAST in settings.env.opponents else 0)]
        self.players: list[Player] = [player, *fixed.values(), *self.pool]
        self.names = [SELF, *fixed, *[PAST] * len(self.pool)]
        self.first_snapshot = 1 + len(fixed)
        # Each of these is as likely as the others. The first snapshot stands for the whole pool.
        self.choices = list(range(SELF not in settings.env.opponents, self.first_snapshot + bool(self.pool)))
        self.interval = max(1, settings.total_steps // SNAPSHOTS_PER_RUN)
        self.generator = np.random.default_rng(seed)
        self.snapshot_steps: list[int] = []  # the step of each filled place in the pool
        self.scores = np.full(POOL_SIZE, 0.5)  # against each: 1 for a win, ½ for a draw and 0 for a loss

    def take_snapshot_if_due(self) -> None:
        """A new snapshot replaces the oldest in a full pool, and takes over its games."""
        steps = self.learner.steps
        taken = self.snapshot_steps
        if not self.pool or (taken and steps < max(taken) + self.interval):
            return
        place = len(taken) if len(taken) < POOL_SIZE else taken.index(min(taken))
        taken[place : place + 1] = [steps]
        self.pool[place].load(weights_of(self.learner), steps)
        self.scores[place] = 0.5

    def draw(self) -> tuple[int, list[int]]:
        """Return the learner's seat, and the player of each seat. One opponent fills all the other seats.

        A snapshot has the weight (1 − x)², where x is the learner's score against it (Vinyals et al. 2019).
        """
        for_seat, for_opponent, for_snapshot = self.generator.random(3).tolist()
        seat = int(for_seat * self.seats)
        opponent = self.choices[int(for_opponent * len(self.choices))]
        if opponent == self.first_snapshot:
            totals = np.cumsum((1 - self.scores[: len(self.snapshot_steps)]) ** 2 + LEAST_WEIGHT)
            opponent += int(totals.searchsorted(for_snapshot * totals[-1]))
        return seat, [0 if each == seat else opponent for each in range(self.seats)]

    def record(self, opponent: int, margin: float) -> None:
        """Note a game's result. The margin is the learner's return minus the other seats' mean."""
        if (place := opponent - self.first_snapshot) >= 0:
            self.scores[place] += ((np.sign(margin) + 1) / 2 - self.scores[place]) / SCORE_MEMORY

    def save(self) -> dict[str, Any]:
        return {
            "generator": self.generator.bit_generator.state,
            "snapshots": [weights_of(snapshot.algorithm) for snapshot in self.pool[: len(self.snapshot_steps)]],
            "snapshot_steps": list(self.snapshot_steps),
            "scores": self.scores.copy(),
            "checksums": self._checksums(),
        }

    def _checksums(self) -> dict[str, str]:
        return {name: player.checksum for name, player in zip(self.names, self.players) if player.checksum}

    def load(self, saved: dict[str, Any]) -> str | None:
        """Return why the opponents will not play as they would have, or None if they will."""
        self.generator.bit_generator.state = saved["generator"]
        self.snapshot_steps = saved["snapshot_steps"][: len(self.pool)]
        self.scores = saved["scores"]
        for snapshot, weights, steps in zip(self.pool, saved["snapshots"], self.snapshot_steps):
            snapshot.load(weights, steps)
        changed = (name for name, now in self._checksums().items() if saved["checksums"].get(name, now) != now)
        return next((f"the weights of the opponent {name} have changed" for name in changed), None)
