"""Records what a resume needs to bring an env back to its state: the last reset seed, and the actions since then."""

from typing import Any

import numpy as np
from gymnasium.utils.seeding import np_random

from rltrain.envs.factory import EnvFactory
from rltrain.seeding import derive_env_seed

MAX_ACTIONS = 200_000
# A reset of all envs with this seed only tries them, and so uses up no scenario.
TRIAL_SEED = 0


class ActionLog:
    def __init__(self, factory: EnvFactory, seed: int, index: int) -> None:
        self.reseed_every = 0 if factory.evaluating else factory.reseed_every
        self.factory = factory
        self.keep_actions = factory.replay_actions
        self.stream = seed, index
        self.reseeds = self.steps = 0
        self.actions: list[np.ndarray] = []
        self.progress: dict[int, tuple[int, int]] = {}  # set_progress's arguments, by the number of earlier actions
        self.seatings: dict[int, list[int | None]] = {}  # the scripts that took seats in a game, likewise

    @property
    def episode(self) -> int:
        """The number of the present episode in an evaluation, whose envs take the episodes in turn."""
        return self.stream[1] + self.reseeds * self.factory.num_envs

    @property
    def seed(self) -> int:
        if self.factory.evaluating:
            return derive_env_seed(self.stream[0], self.episode)
        return derive_env_seed(*self.stream, self.reseeds)

    @property
    def options(self) -> dict[str, Any] | None:
        return None if self.stream[0] == TRIAL_SEED else self.factory.scenario(self.episode)

    def seed_for_reset(self) -> int | None:
        """Return a new seed once `reseed_every` steps have passed, and otherwise None.

        A new seed restarts the log, which keeps the replay short. Seeding every reset would be slow on Atari,
        so only evaluation does that.
        """
        if self.steps < self.reseed_every:
            return None
        self.reseeds += 1
        self.steps = 0
        self.actions = []
        self.progress = {}
        self.seatings = {}
        return self.seed

    def record(self, action: np.ndarray) -> None:
        self.steps += 1
        if self.keep_actions and self.steps <= MAX_ACTIONS:
            self.actions.append(action)

    def record_progress(self, progress: tuple[int, int]) -> None:
        self.progress[len(self.actions)] = progress

    def save(self) -> dict[str, Any]:
        actions = np.array(self.actions) if len(self.actions) == self.steps else None
        counts = {"stream": list(self.stream), "reseeds": self.reseeds, "steps": self.steps}
        seatings = {"seatings": self.seatings} if self.seatings else {}
        return counts | {"actions": actions, "progress": self.progress} | seatings

    @classmethod
    def at_last_seed(cls, factory: EnvFactory, saved: dict[str, Any]) -> "ActionLog":
        history = cls(factory, saved["stream"][0], saved["stream"][1])
        history.reseeds = saved["reseeds"]
        return history


class ResetStream:
    """The random generator for an env's initial states, in a backend that saves its physics and replays no actions."""

    def __init__(self, history: ActionLog) -> None:
        self.history = history
        self.generator = np_random(history.seed)[0]

    def end_episode(self, length: int) -> None:
        self.history.steps += length
        if (seed := self.history.seed_for_reset()) is not None:
            self.generator = np_random(seed)[0]

    def save(self) -> dict[str, Any]:
        return {"history": self.history.save(), "generator": self.generator.bit_generator.state}

    @classmethod
    def restore(cls, factory: EnvFactory, saved: dict[str, Any]) -> "ResetStream":
        stream = cls(ActionLog.at_last_seed(factory, saved["history"]))
        stream.history.steps = saved["history"]["steps"]
        stream.generator.bit_generator.state = saved["generator"]
        return stream
