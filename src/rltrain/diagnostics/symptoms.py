"""Finds signs of trouble in the numbers that an algorithm logs about its own updates."""

import math
from collections import Counter
from collections.abc import Iterator

from rltrain.config.settings import RunSettings
from rltrain.runs.metrics import Row
from rltrain.spaces.agents import Spaces

LASTING_ROWS = 3  # a symptom is lasting once this many consecutive rows show it
MIN_STD = 0.02  # of a Gaussian policy, whose actions lie within ±1
MIN_ENTROPY = 0.005  # of a discrete policy
MAX_KL = 0.2
MIN_EXPLAINED_VARIANCE = 0.05
MAX_CLIPPED = 0.8
UNIT_GAUSSIAN_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)
Q_MARGIN = 3.0  # a critic that learns well can overshoot its bound for a while, but not by this factor
Q_GROWTH = 10.0  # Q must also grow by this factor, so that the initial weights cannot explain it


class Symptoms:
    """Counts the consecutive rows that show each symptom. Runs that learn well have them too, all but "q"."""

    def __init__(self, settings: RunSettings, spaces: Spaces | None) -> None:
        self.settings = settings
        self.min_entropy = _min_entropy(spaces)
        self.streaks: Counter[str] = Counter()
        self.warnings: dict[str, str] = {}
        self.has_explained = False
        self.largest_reward = 0.0  # of one step, with any entropy bonus
        self.longest_episode = 0.0
        self.first_q: float | None = None

    def read(self, row: Row) -> None:
        self.has_explained |= row.get("train/explained_variance", 0) > MIN_EXPLAINED_VARIANCE
        self.longest_episode = max(self.longest_episode, row.get("episode/length", 0))
        for name, is_present, warning in self._check(row):
            self.streaks[name] = self.streaks[name] + 1 if is_present else 0
            self.warnings[name] = warning

    def likely_causes(self, returns_vary: bool) -> dict[str, str]:
        """Return a warning for each symptom that has lasted, by name. A diverging Q counts from its first row."""
        names = [name for name, streak in self.streaks.items() if streak >= (1 if name == "q" else LASTING_ROWS)]
        return {name: self.warnings[name] for name in names if returns_vary or name != "critic"}

    def _check(self, row: Row) -> Iterator[tuple[str, bool, str]]:
        """Yield each symptom that this row can show: its name, whether it is present, and what to say."""
        algo = self.settings.algo
        if "train/mean_q" in row and "train/max_reward" in row and not algo.get("categorical"):  # atoms bound its Q
            yield "q", *self._check_q(row)
        if (entropy := row.get("train/entropy")) is not None and "entropy_coef" in algo:
            warning = f"the policy has all but stopped exploring (train/entropy is {entropy:.2g}). "
            yield "entropy", entropy < self.min_entropy, warning + "Raise algo.entropy_coef, or lower algo.lr."
        if (kl := row.get("train/kl")) is not None:
            warning = f"updates move the policy too far (train/kl is {kl:.2g}). "
            yield "kl", kl > MAX_KL, warning + "Lower algo.lr, or set algo.target_kl=0.05."
        if (clipped := row.get("train/action_clip_fraction")) is not None:
            warning = f"{clipped:.0%} of the actions are clipped to their bounds, where noise explores nothing. "
            advice = f"Try {'algo.bounds_coef=0.1' if 'bounds_coef' in algo else 'algo.squash=true'}."
            yield "clipping", clipped > MAX_CLIPPED, warning + advice
        if "train/explained_variance" in row:
            warning = f"explained variance has stayed below {MIN_EXPLAINED_VARIANCE}, so the critic predicts nothing. "
            is_scaled = "normalize_reward" in self.settings.wrappers
            remedy = "a lower algo.gamma" if is_scaled else "'+wrappers.normalize_reward={}'"
            yield "critic", not self.has_explained, warning + f"Try {remedy}."

    def _check_q(self, row: Row) -> tuple[bool, str]:
        """Check Q against the bound |Q| ≤ (max |r| + max α|H|) / (1 − γ), in the units that the critic learns in."""
        algo = self.settings.algo
        bonus = row.get("train/alpha", 0) * abs(row.get("train/entropy", 0))
        self.largest_reward = max(self.largest_reward, row["train/max_reward"] + bonus)
        bound = self.largest_reward * (1 / (1 - algo["gamma"]) if algo["gamma"] < 1 else self.longest_episode)
        q = row["train/mean_q"]
        if self.first_q is None:
            self.first_q = q
        # Fresh weights give values under 1, whatever the units. Weights from another run may give any value.
        initial_bound = min(Q_GROWTH * abs(self.first_q), math.inf if self.settings.init_from else 1.0)
        is_beyond = bound > 0 and abs(q) > max(Q_MARGIN * bound, initial_bound)
        remedies = ["a lower algo.lr"]
        if "target_every" in algo or "tau" in algo:
            remedies.append("a larger algo.target_every" if "target_every" in algo else "a smaller algo.tau")
        remedies.append("a lower algo.gamma" if self.settings.network.layer_norm else "network.layer_norm=true")
        warning = f"the critic has diverged: train/mean_q is {q:.2g}, and the rewards so far allow at most "
        return is_beyond, warning + f"±{bound:.2g}. Try {', '.join(remedies[:-1])} or {remedies[-1]}."


def _min_entropy(spaces: Spaces | None) -> float:
    # A mask may leave one choice.
    if spaces is None or spaces.picked_padding or (spaces.masked and not spaces.continuous):
        return -math.inf
    return spaces.action_size * (math.log(MIN_STD) + UNIT_GAUSSIAN_ENTROPY) if spaces.continuous else MIN_ENTROPY
