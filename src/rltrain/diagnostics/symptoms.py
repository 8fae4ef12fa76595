"""Finds signs of trouble in the numbers that an algorithm logs about its own updates."""

import math
from collections import Counter
from collections.abc import Iterator

from rltrain.config.settings import RunSettings
from rltrain.runs.metrics import Row
from rltrain.spaces.agents import Spaces

PATIENCE = 3  # rows on end that must show a symptom
LEAST_STD = 0.02  # of a Gaussian policy, whose actions lie within ±1
LEAST_ENTROPY = 0.005  # of a discrete one
MOST_KL = 0.2
LEAST_EXPLAINED = 0.05
MOST_CLIPPED = 0.8
UNIT_GAUSSIAN_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)
Q_MARGIN = 3.0  # a critic that learns well can overshoot its bound for a while, but not by this factor
Q_GROWTH = 10.0  # over its first value, which shows that a Q beyond its bound is no leftover of the initial weights


class Symptoms:
    """The on-policy symptoms. Runs that learn well have them too, so they prove nothing by themselves."""

    def __init__(self, settings: RunSettings, spaces: Spaces | None) -> None:
        self.settings = settings
        self.least_entropy = _least_entropy(spaces)
        self.streaks: Counter[str] = Counter()
        self.warnings: dict[str, str] = {}
        self.has_explained = False

    def read(self, row: Row) -> None:
        self.has_explained |= row.get("train/explained_variance", 0) > LEAST_EXPLAINED
        for name, is_present, warning in self._check(row):
            self.streaks[name] = self.streaks[name] + 1 if is_present else 0
            self.warnings[name] = warning

    def lasting(self, returns_vary: bool) -> dict[str, str]:
        """Return a warning for each, by name. Unless the returns vary, the critic has nothing to explain."""
        names = [name for name, streak in self.streaks.items() if streak >= PATIENCE]
        return {name: self.warnings[name] for name in names if returns_vary or name != "critic"}

    def _check(self, row: Row) -> Iterator[tuple[str, bool, str]]:
        """Yield each symptom that this row can show: its name, whether it is present, and what to say."""
        algo = self.settings.algo
        if (entropy := row.get("train/entropy")) is not None and "entropy_coef" in algo:
            warning = f"the policy has all but stopped exploring (train/entropy is {entropy:.2g}). "
            yield "entropy", entropy < self.least_entropy, warning + "Raise algo.entropy_coef, or lower algo.lr."
        if (kl := row.get("train/kl")) is not None:
            warning = f"updates move the policy too far (train/kl is {kl:.2g}). "
            yield "kl", kl > MOST_KL, warning + "Lower algo.lr, or set algo.target_kl=0.05."
        if (clipped := row.get("train/action_clip_fraction")) is not None:
            warning = f"{clipped:.0%} of the actions are clipped to their bounds, where noise explores nothing. "
            advice = f"Try {'algo.bounds_coef=0.1' if 'bounds_coef' in algo else 'algo.squash=true'}."
            yield "clipping", clipped > MOST_CLIPPED, warning + advice
        if "train/explained_variance" in row:
            warning = f"explained variance has stayed below {LEAST_EXPLAINED}, so the critic predicts nothing. "
            is_scaled = "normalize_reward" in self.settings.wrappers
            remedy = "a lower algo.gamma" if is_scaled else "'+wrappers.normalize_reward={}'"
            yield "critic", not self.has_explained, warning + f"Try {remedy}."


def _least_entropy(spaces: Spaces | None) -> float:
    if spaces is None or (spaces.masked and not spaces.continuous):  # a mask may leave one choice
        return -math.inf
    return spaces.action_size * (math.log(LEAST_STD) + UNIT_GAUSSIAN_ENTROPY) if spaces.continuous else LEAST_ENTROPY


class Divergence:
    """Holds Q against |Q| ≤ (max |r| + max α|H|) / (1 − γ), in the units that the critic learns in."""

    def __init__(self, settings: RunSettings) -> None:
        self.settings = settings
        # Hindsight, and a user's algorithm, may learn from rewards that no step has paid.
        self.knows_every_reward = not (settings.algo.get("her") or settings.has_own_algorithm)
        self.largest_reward = 0.0  # of one step, with any entropy bonus
        self.longest_episode = 0.0
        self.first_q: float | None = None
        self.q = 0.0
        self.streak = 0

    @property
    def is_present(self) -> bool:
        return self.streak > 0

    @property
    def is_lasting(self) -> bool:
        return self.streak >= PATIENCE

    @property
    def bound(self) -> float:
        gamma = self.settings.algo["gamma"]
        return self.largest_reward * (1 / (1 - gamma) if gamma < 1 else self.longest_episode)

    def read(self, row: Row) -> None:
        self.longest_episode = max(self.longest_episode, row.get("episode/length", 0))
        # A categorical critic cannot leave its atoms.
        if "train/mean_q" not in row or "train/max_reward" not in row or self.settings.algo.get("categorical"):
            return
        bonus = row.get("train/alpha", 0) * abs(row.get("train/entropy", 0))
        self.largest_reward = max(self.largest_reward, row["train/max_reward"] + bonus)
        self.q = row["train/mean_q"]
        if self.first_q is None:
            self.first_q = self.q
        # New weights give values under 1, whatever the units. Those of another run may give any.
        leftover = min(Q_GROWTH * abs(self.first_q), math.inf if self.settings.init_from else 1.0)
        is_beyond = self.bound > 0 and abs(self.q) > max(Q_MARGIN * self.bound, leftover)
        self.streak = self.streak + 1 if is_beyond else 0

    def warning(self) -> str:
        algo = self.settings.algo
        remedies = ["a lower algo.lr"]
        if "target_every" in algo or "tau" in algo:
            remedies.append("a larger algo.target_every" if "target_every" in algo else "a smaller algo.tau")
        remedies.append("a lower algo.gamma" if self.settings.network.layer_norm else "network.layer_norm=true")
        return (
            f"the critic has diverged: train/mean_q is {self.q:.2g}, and the rewards so far allow at most "
            f"±{self.bound:.2g}. Try {', '.join(remedies[:-1])} or {remedies[-1]}."
        )
