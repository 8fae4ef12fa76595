"""Reads a run's logged numbers as they come, and says once, with the key to try, what has gone wrong.

Each limit lies well outside what the shipped presets log when they learn.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator

from rltrain.config.settings import RunSettings
from rltrain.runs.metrics import Row
from rltrain.spaces.agents import Spaces
from rltrain.system.terminal import score

log = logging.getLogger("rltrain")

PATIENCE = 10  # rows on end that must show a fault
LEAST_SPREAD = 0.02  # of a Gaussian policy, whose actions lie within ±1
LEAST_ENTROPY = 0.005  # of a discrete one
MOST_KL = 0.2
LEAST_EXPLAINED = 0.05
MOST_CLIPPED = 0.8
LARGEST_FALL = 0.3  # as a share of the best policy's gain over the first
ROUNDING = 1e-6  # returns this close, for their size, are the same
EXPLORATION_KEYS = ("entropy_coef", "epsilon_span", "noise_sigma", "warmup_steps")
UNIT_GAUSSIAN_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)


class Health:
    """The `earlier` rows of a resumed run are read in silence, so that it says what an unbroken one would."""

    def __init__(self, settings: RunSettings, spaces: Spaces, earlier: Iterable[Row] = ()) -> None:
        self.settings = settings
        self.spaces = spaces
        self.streaks: Counter[str] = Counter()
        self.reported: set[str] = set()
        self.has_explained = False
        self.lowest_return = math.inf
        self.last_varied_step = 0  # when an episode last returned more than the lowest
        self.first_score: float | None = None
        self.evaluations: list[Row] = []
        for row in earlier:
            self._read(row)

    def notice(self, row: Row) -> None:
        for warning in self._read(row):
            log.warning("%s", warning)

    def _read(self, row: Row) -> list[str]:
        self.has_explained |= row.get("train/explained_variance", 0) > LEAST_EXPLAINED
        if "episode/return" in row:
            self._read_returns(row)
        if self.first_score is None:
            self.first_score = row.get(f"episode/{self.settings.eval.metric}")
        if self.settings.score_tag in row:
            self.evaluations.append(row)
        warnings = []
        for fault, is_there, warning in self._faults(row):
            self.streaks[fault] = self.streaks[fault] + 1 if is_there else 0
            if self.streaks[fault] >= PATIENCE and fault not in self.reported:
                self.reported.add(fault)
                warnings.append(warning)
        return warnings

    def _read_returns(self, row: Row) -> None:
        mean = row["episode/return"]
        rounding = ROUNDING * abs(mean)
        has_moved = math.isfinite(self.lowest_return) and abs(mean - self.lowest_return) > rounding
        if has_moved or row.get("episode/return_std", 0) > rounding:
            self.last_varied_step = row["step"]
        self.lowest_return = min(self.lowest_return, mean)

    def _faults(self, row: Row) -> Iterator[tuple[str, bool, str]]:
        """For each that this row can tell of: its name, whether it is there, and what to say."""
        algo = self.settings.algo
        is_early = row["step"] < self.settings.total_steps / 2
        if (entropy := row.get("train/entropy")) is not None and "entropy_coef" in algo:
            warning = f"the policy has all but stopped exploring (train/entropy is {entropy:.2g}). "
            advice = "If it is not good yet, raise algo.entropy_coef or lower algo.lr."
            yield "spread", is_early and entropy < self._least_entropy(), warning + advice
        if (kl := row.get("train/kl")) is not None:
            warning = f"updates move the policy too far (train/kl is {kl:.2g}). "
            yield "kl", kl > MOST_KL, warning + "Lower algo.lr, or set algo.target_kl=0.05."
        if (clipped := row.get("train/action_clip_fraction")) is not None:
            warning = f"{clipped:.0%} of the actions are clipped to their bounds, where noise explores nothing. "
            advice = f"Try {'algo.bounds_coef=0.1' if 'bounds_coef' in algo else 'algo.squash=true'}."
            yield "clipping", is_early and clipped > MOST_CLIPPED, warning + advice
        if "train/explained_variance" in row and self.last_varied_step:
            warning = "the critic has never explained the returns (train/explained_variance). "
            is_scaled = "normalize_reward" in self.settings.wrappers
            remedy = "a lower algo.gamma" if is_scaled else "'+wrappers.normalize_reward={}'"
            advice = f"If the policy is not good yet, try {remedy}."  # states of equal worth leave nothing to explain
            yield "critic", not (is_early or self.has_explained), warning + advice
        if "episode/return" in row:
            key = next((f"a larger algo.{key}" for key in EXPLORATION_KEYS if key in algo), "more total_steps")
            warning = f"for half the run, every episode has returned {score(self.lowest_return)}. "
            advice = f"Check the env's reward with `rltrain check`, or try {key}."
            yield "reward", row["step"] - self.last_varied_step >= self.settings.total_steps / 2, warning + advice

    def _least_entropy(self) -> float:
        if not self.spaces.continuous:
            return -math.inf if self.spaces.masked else LEAST_ENTROPY  # a mask may leave one choice
        return self.spaces.action_size * (math.log(LEAST_SPREAD) + UNIT_GAUSSIAN_ENTROPY)

    def judge_final_policy(self) -> None:
        if not self.evaluations or self.first_score is None:
            return
        tag = self.settings.score_tag
        sign = 1 if self.settings.eval.goal == "max" else -1
        best = max(self.evaluations, key=lambda row: sign * row[tag])
        final = self.evaluations[-1]
        fall = sign * (best[tag] - final[tag])
        gain = sign * (best[tag] - self.first_score)
        noise = math.hypot(_standard_error(best, tag), _standard_error(final, tag))
        if gain > 3 * noise and fall > max(LARGEST_FALL * gain, 3 * noise) and len(self.evaluations) > 2:
            is_constant = self.settings.algo["lr_schedule"] == "constant"
            log.warning(
                "the final policy scores %s, far below the %s of step %s. Use at=best, and next time try %s.",
                score(final[tag]),
                score(best[tag]),
                f"{best['step']:,}",
                "algo.lr_schedule=linear" if is_constant else "a lower algo.lr",
            )


def _standard_error(row: Row, tag: str) -> float:
    """0 where no spread is logged."""
    variance = row[tag] * (1 - row[tag]) if tag.startswith("eval/success_") else row.get(f"{tag}_std", 0) ** 2
    return math.sqrt(max(variance, 0) / row.get("eval/count", 1))
