"""Reads a run's logged numbers as they come, and says once, with the key to try, what has gone wrong.

A run is doing badly if it is no better than a random policy, or if it ends far below its best. The optimiser's
symptoms are common in runs that learn well, so they are named only beside such evidence, as its likely causes.
"""

import math
from collections.abc import Iterator
from itertools import product

from rltrain.config.settings import TRAINING_SCORE, RunSettings
from rltrain.diagnostics.symptoms import Divergence, Symptoms
from rltrain.evaluation.significance import ROUNDING, Sample
from rltrain.runs.metrics import Row
from rltrain.spaces.agents import Spaces
from rltrain.system.terminal import score

FEWEST_STEPS = 5000  # a shorter run only tries something out, and is not expected to beat a random policy
LARGEST_FALL = 0.3  # as a share of the best policy's gain over a random one
# These are in standard errors.
LIKELY_LEAD = 2.0
CLEAR_LEAD = 3.0
# If training's returns vary this many times as much as evaluation's, evaluation has missed a rare outcome.
RARE_OUTCOMES = 3.0
FEWEST_TRAINING_EPISODES = 10  # of a score. Those that end together are often alike, so a few show too little noise
SOLVED = 0.9  # a policy with this success rate does its task, even if a random one does too
EXPLORATION_KEYS = ("entropy_coef", "epsilon_span", "noise_sigma", "warmup_steps")

Warnings = dict[str, str]  # by the name of the fault


class Health:
    """It reads nothing but rows, so a finished run can be judged again. Without `spaces`, entropy is not judged."""

    def __init__(self, settings: RunSettings, spaces: Spaces | None) -> None:
        self.settings = settings
        self.symptoms = Symptoms(settings, spaces)
        self.divergence = Divergence(settings)
        self.reported: set[str] = set()
        self.training: list[tuple[int, Sample]] = []  # the step and the returns of each row that has episodes
        self.lowest_return = math.inf
        self.last_varied_step = 0  # when an episode last returned more than the lowest
        self.first_score: float | None = None
        self.evaluations: list[Row] = []  # those that compare with the latest
        self.baseline: Row = {}

    def read(self, row: Row, scored_since: int = 0) -> Warnings:
        """Return what is newly wrong. Scores from before the step `scored_since` were measured in another way."""
        settings = self.settings
        self.symptoms.read(row)
        self.divergence.read(row)
        if "episode/return" in row:
            self._read_returns(row)
        if self.first_score is None:
            self.first_score = row.get(f"episode/{settings.eval.metric}")
        if "baseline/random/return" in row:
            self.baseline = row
        if self.baseline.get("step", scored_since) < scored_since:
            self.baseline = {}
        if is_scored := settings.score_tag in row or "eval/return" in row:
            self.evaluations = [each for each in [*self.evaluations, row] if each["step"] >= scored_since]

        found: Warnings = {}
        if self.divergence.is_lasting and self.divergence.knows_every_reward:
            found["q"] = self.divergence.warning()
        if (
            "episode/return" in row
            and row.get("episode/success_rate", 0) < SOLVED
            and self._has_one_return(row["step"])
        ):
            found["reward"] = self._one_return_warning()
        if is_scored and row["step"] >= settings.total_steps / 2 and self._stays_below_random():
            found |= self._likely_causes()
        return self._new(found)

    def conclude(self) -> Warnings:
        """Return what is wrong with the finished run, and has not been said."""
        found: Warnings = {}
        if self._is_like_random():
            found |= self._likely_causes()
            if "reward" not in self.reported:
                found["random"] = self._random_warning()
        if fall := self._fall_warning():
            found |= {fault: warning for fault, warning in self._likely_causes().items() if fault in ("q", "kl")}
            found["fall"] = fall
        return self._new(found)

    def _new(self, found: Warnings) -> Warnings:
        new = {fault: warning for fault, warning in found.items() if fault not in self.reported}
        self.reported |= new.keys()
        return new

    def _likely_causes(self) -> Warnings:
        diverges = {"q": self.divergence.warning()} if self.divergence.is_present else {}
        return diverges | self.symptoms.lasting(returns_vary=self.last_varied_step > 0)

    def _read_returns(self, row: Row) -> None:
        returns = _returns(row, "episode")
        self.training.append((row["step"], returns))
        rounding = ROUNDING * abs(returns.mean)
        has_moved = math.isfinite(self.lowest_return) and abs(returns.mean - self.lowest_return) > rounding
        if has_moved or returns.std > rounding:
            self.last_varied_step = row["step"]
        self.lowest_return = min(self.lowest_return, returns.mean)

    def _training_between(self, start: float, end: float) -> Sample:
        return Sample.pooled(returns for step, returns in self.training if start < step <= end)

    def _has_one_return(self, step: int) -> bool:
        """Whether every episode of half the run has had the lowest return yet, which random actions reach too."""
        total_steps = self.settings.total_steps
        if "reward" in self.reported or total_steps < FEWEST_STEPS or step - self.last_varied_step < total_steps / 2:
            return False
        if not self._training_between(self.last_varied_step, step).is_large_enough:
            return False
        above = self.lowest_return + ROUNDING * abs(self.lowest_return)
        if any(returns.mean > above for returns in self._evaluations_after(self.last_varied_step)):
            return False
        if not self.baseline:  # a policy that was not trained from scratch may have been perfect all along
            return not self.settings.init_from
        random = _returns(self.baseline, "baseline/random")
        if self.lowest_return > random.mean + ROUNDING * abs(random.mean):
            return False
        return random.is_large_enough or not self.settings.init_from

    def _one_return_warning(self) -> str:
        keys = (f"a larger algo.{key}" for key in EXPLORATION_KEYS if key in self.settings.algo)
        return (
            f"for half the run, every episode has returned {score(self.lowest_return)}. "
            f"Check the env's reward with `rltrain check`, or try {next(keys, 'more total_steps')}."
        )

    def _evaluations_after(self, step: float) -> list[Sample]:
        return [_returns(row, "eval") for row in self.evaluations if row["step"] > step and "eval/return" in row]

    def _random_returns(self) -> Sample | None:
        """Return the random policy's, unless the latest evaluation cannot fairly be held against them."""
        if not (self.baseline and self.evaluations) or "eval/return" not in (latest := self.evaluations[-1]):
            return None
        random, own = _returns(self.baseline, "baseline/random"), _returns(latest, "eval")
        if latest["step"] < FEWEST_STEPS or latest.get("eval/success_rate", 0) >= SOLVED:
            return None
        training = self._training_between(latest["step"] / 2, latest["step"])
        has_rare_outcomes = 0 < RARE_OUTCOMES * max(random.std, own.std) < training.std
        return random if random.is_large_enough and own.is_large_enough and not has_rare_outcomes else None

    def _stays_below_random(self) -> bool:
        """Whether each of the last three evaluations is worse. Until a run ends, nothing less counts against it."""
        if (random := self._random_returns()) is None or len(latest := self._evaluations_after(-1)[-3:]) < 3:
            return False
        return all(random.lead_over(returns) > LIKELY_LEAD for returns in latest)

    def _is_like_random(self) -> bool:
        """Whether the latest policy is worse than a random one, or nothing in the logs shows it to be better."""
        if (random := self._random_returns()) is None:
            return False
        step = self.evaluations[-1]["step"]
        late = self._evaluations_after(step / 2)
        if random.lead_over(late[-1]) > LIKELY_LEAD:
            return True
        # A small gain is lost in the noise of one evaluation, but may show in several, or in training's many episodes.
        # The first of those come from an untrained policy, which stands in for a random one if it scores alike.
        trained = [late[-1], Sample.pooled(late), self._training_between(0.75 * step, step)]
        untrained = [random, *(first for _, first in self.training[:1] if random.lead_over(first) <= LIKELY_LEAD)]
        pairs = product(*([each for each in side if each.is_large_enough] for side in (trained, untrained)))
        return not any(after.lead_over(before) > LIKELY_LEAD for after, before in pairs)

    def _random_warning(self) -> str:
        final, random = self.evaluations[-1]["eval/return"], self.baseline["baseline/random/return"]
        has_cause = self.reported or self._likely_causes()
        advice = "" if has_cause else " Check the env with `rltrain check`, or try more total_steps or another algo.lr."
        return (
            f"the final policy is not measurably better than a random one: it returns {score(final)}, "
            f"and random actions return {score(random)}.{advice}"
        )

    def _scores(self) -> Iterator[tuple[int, Sample]]:
        """Yield the step and the sample of each score whose noise is known."""
        tag = self.settings.score_tag
        is_return = self.settings.eval.metric == "return"
        start = 0
        for row in self.evaluations:
            if tag == TRAINING_SCORE:
                period = self._training_between(start, row["step"])
                if is_return and tag in row and period.size >= FEWEST_TRAINING_EPISODES:
                    yield row["step"], period._replace(mean=row[tag])
            elif tag in row and (std := row.get("eval/return_std" if is_return else "eval/score_std")) is not None:
                yield row["step"], Sample(row[tag], std, row["eval/count"])
            start = row["step"]

    def _fall_warning(self) -> str | None:
        settings = self.settings
        scores = dict(self._scores())
        start = self.baseline.get(f"baseline/random/{settings.eval.metric}", self.first_score)
        if len(scores) < 3 or start is None or self.evaluations[-1]["step"] not in scores:
            return None
        sign = 1 if settings.eval.goal == "max" else -1
        best_step = max(scores, key=lambda step: sign * scores[step].mean)
        best, final = scores[best_step], scores[max(scores)]
        if not (best.is_large_enough and final.is_large_enough) or sign * best.lead_over(final) <= CLEAR_LEAD:
            return None
        gain = sign * (best.mean - start)
        if sign * best.lead_over(final._replace(mean=start)) <= CLEAR_LEAD:
            return None
        if sign * (best.mean - final.mean) <= LARGEST_FALL * gain:
            return None
        remedy = "algo.lr_schedule=linear" if settings.algo["lr_schedule"] == "constant" else "a lower algo.lr"
        last, highest = (score(each.mean, abs(best.mean - final.mean)) for each in (final, best))
        return (
            f"the final policy scores {last}, far below the {highest} of step {best_step:,}. "
            f"Use at=best, and next time try {remedy}."
        )


def _returns(row: Row, prefix: str) -> Sample:
    return Sample(row[f"{prefix}/return"], row.get(f"{prefix}/return_std", 0.0), row.get(f"{prefix}/count", 1))
