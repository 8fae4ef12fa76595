"""What brings any env back to where it was: the seed of a recent reset, and the actions since."""

from typing import Any

import numpy as np

from rltrain.envs.recipe import Recipe
from rltrain.seeding import derive_env_seed

MAX_ACTIONS = 200_000


class History:
    def __init__(self, recipe: Recipe, seed: int, index: int, keep_actions: bool = True) -> None:
        self.reseed_every, self.keep_actions = recipe.reseed_every, keep_actions and recipe.replay_actions
        self.stream = seed, index
        self.reseeds = self.steps = 0
        self.actions: list[np.ndarray] = []

    @property
    def seed(self) -> int:
        return derive_env_seed(*self.stream, self.reseeds)

    def seed_for_reset(self) -> int | None:
        """A fresh seed now and then, which bounds the replay. Seeding every reset would be slow on Atari."""
        if self.steps < self.reseed_every:
            return None
        self.reseeds, self.steps, self.actions = self.reseeds + 1, 0, []
        return self.seed

    def record(self, action: np.ndarray) -> None:
        self.steps += 1
        if self.keep_actions and self.steps <= MAX_ACTIONS:
            self.actions.append(action)

    def save(self) -> dict[str, Any]:
        complete = len(self.actions) == self.steps
        actions = np.array(self.actions) if complete else None
        return {"stream": list(self.stream), "reseeds": self.reseeds, "steps": self.steps, "actions": actions}

    @classmethod
    def at_last_seed(cls, recipe: Recipe, saved: dict[str, Any], keep_actions: bool = True) -> "History":
        history = cls(recipe, saved["stream"][0], saved["stream"][1], keep_actions)
        history.reseeds = saved["reseeds"]
        return history
