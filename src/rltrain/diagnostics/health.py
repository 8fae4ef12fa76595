"""Watches a run's logged numbers, and warns once about each problem, with a config key to try.

A run is doing badly if it is no better than a random policy, or if it ends far below its best. Symptoms such as a high
KL divergence are common in runs that learn well, so they are reported only for a run that is doing badly.
"""

import math
from collections.abc import Iterator
from itertools import product

from rltrain.config.settings import TRAINING_SCORE, RunSettings
from rltrain.diagnostics.symptoms import LASTING_ROWS, Symptoms
from rltrain.evaluation.significance import ROUNDING, Sample
from rltrain.runs.limits import broken_limits
from rltrain.runs.metrics import Row
from rltrain.spaces.agents import Spaces
from rltrain.system.terminal import score

FEWEST_STEPS = 5000  # a shorter run is only a trial, and is not expected to beat a random policy
LARGEST_FALL = 0.3  # as a share of the best policy's gain over a random one
# A lead is a difference between two mean scores, in standard errors.
LIKELY_LEAD = 2.0
CLEAR_LEAD = 3.0
# If training's returns vary this many times as much as evaluation's, evaluation has missed a rare outcome.
RARE_OUTCOMES = 3.0
FEWEST_TRAINING_EPISODES = 10  # per score; episodes that end together are often alike, so a few understate the noise
SOLVED = 0.9  # a policy with this success rate does its task, even if a random one does too
EXPLORATION_KEYS = ("entropy_coef", "epsilon_span", "noise_sigma", "warmup_steps")

Warnings = dict[str, str]  # by the name of the fault


class Health:
    """Judges a run from its logged rows alone, so it also works on a finished run. Judging entropy needs `spaces`."""

    def __init__(self, settings: RunSettings, spaces: Spaces | None) -> None:
        self.settings = settings
        self.symptoms = Symptoms(settings, spaces)
        self.reported: set[str] = set()
        self.training: list[tuple[int, Sample]] = []  # the step and the returns of each row that has episodes
        self.lowest_return = math.inf
        self.last_varied_step = 0  # when an episode last returned more than the lowest
        self.first_score: float | None = None
        self.evaluations: list[Row] = []  # only those that are comparable with the latest
        self.baseline: Row = {}
        self.first_returns: Row | None = None  # the first row of a team's episodes, while their sum has never varied
        self.may_be_zero_sum = bool(spaces and spaces.num_agents > 1)

    def read(self, row: Row, scored_since: int = 0) -> Warnings:
        """Read a row, and return any new warnings. Scores from before the step `scored_since` are not comparable."""
        settings = self.settings
        self.symptoms.read(row)
        if "episode/return" in row:
            self._read_returns(row)
        if self.first_score is None:
            self.first_score = row.get(f"episode/{settings.eval.metric}")
        if "baseline/random/return" in row:
            self.baseline = row
        # A random policy that breaks a limit may well earn more than any that keeps it.
        if self.baseline.get("step", scored_since) < scored_since or self._breaks_a_limit(
            self.baseline, "baseline/random"
        ):
            self.baseline = {}
        if is_scored := settings.score_tag in row or "eval/return" in row:
            self.evaluations = [scored for scored in [*self.evaluations, row] if scored["step"] >= scored_since]

        warnings: Warnings = {}
        # Hindsight, GAIL, a bonus and a user's algorithm may learn from rewards that the env never gave.
        knows_every_reward = not (any(map(settings.algo.get, ("her", "gail", "bonus"))) or settings.has_own_algorithm)
        if knows_every_reward and self.symptoms.streaks["q"] >= LASTING_ROWS:
            warnings["q"] = self.symptoms.warnings["q"]
        is_unsolved = "episode/return" in row and row.get("episode/success_rate", 0) < SOLVED
        if self._is_zero_sum(row):
            self.reported |= {"reward", "random"}
            warnings["game"] = (
                "what one agent wins, the others lose, so their mean return is no score. "
                "To train and rate this env as a game, begin a run with env.opponents=self."
            )
        elif is_unsolved and self._has_constant_return(row["step"]):
            warnings["reward"] = self._constant_return_warning()
        if is_scored and row["step"] >= settings.total_steps / 2 and self._stays_below_random():
            warnings |= self._likely_causes()
        return self._unreported(warnings)

    def conclude(self) -> Warnings:
        """Return the warnings about the finished run that have not been given yet."""
        warnings: Warnings = {}
        if self._is_like_random():
            warnings |= self._likely_causes()
            if "reward" not in self.reported:
                warnings["random"] = self._random_warning()
        if fall := self._fall_warning():
            warnings |= {fault: warning for fault, warning in self._likely_causes().items() if fault in ("q", "kl")}
            warnings["fall"] = fall
        return self._unreported(warnings)

    def _is_zero_sum(self, row: Row) -> bool:
        """Return whether the agents' own returns have changed between rows, while their sum has never varied."""
        if not self.may_be_zero_sum or "episode/return" not in row:
            return False
        first = self.first_returns = self.first_returns or row
        own = [tag for tag in first if tag.startswith("episode/return/")]
        rounding = ROUNDING * max(1, *(abs(row.get(tag, 0)) for tag in own))
        self.may_be_zero_sum = (
            row["episode/return_std"] + abs(row["episode/return"] - first["episode/return"]) <= rounding
        )
        return self.may_be_zero_sum and any(abs(row.get(tag, 0) - first[tag]) > rounding for tag in own)

    def _breaks_a_limit(self, row: Row, prefix: str) -> bool:
        limits = self.settings.constraints
        return bool(broken_limits({name: row.get(f"{prefix}/info/{name}", -math.inf) for name in limits}, limits))

    def _unreported(self, warnings: Warnings) -> Warnings:
        new = {fault: warning for fault, warning in warnings.items() if fault not in self.reported}
        self.reported |= new.keys()
        return new

    def _likely_causes(self) -> Warnings:
        return self.symptoms.likely_causes(returns_vary=self.last_varied_step > 0)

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

    def _has_constant_return(self, step: int) -> bool:
        """Return whether, for half the run, every episode has had the lowest return, no better than random actions."""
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

    def _constant_return_warning(self) -> str:
        keys = (f"a larger algo.{key}" for key in EXPLORATION_KEYS if key in self.settings.algo)
        return (
            f"for half the run, every episode has returned {score(self.lowest_return)}. "
            f"Check the env's reward with `rltrain check`, or try {next(keys, 'more total_steps')}."
        )

    def _evaluations_after(self, step: float) -> list[Sample]:
        return [_returns(row, "eval") for row in self.evaluations if row["step"] > step and "eval/return" in row]

    def _random_returns(self) -> Sample | None:
        """Return the random policy's returns, or None if the latest evaluation cannot fairly be compared with them."""
        if not (self.baseline and self.evaluations) or "eval/return" not in (latest := self.evaluations[-1]):
            return None
        random, trained = _returns(self.baseline, "baseline/random"), _returns(latest, "eval")
        if latest["step"] < FEWEST_STEPS or latest.get("eval/success_rate", 0) >= SOLVED:
            return None
        training = self._training_between(latest["step"] / 2, latest["step"])
        has_rare_outcomes = 0 < RARE_OUTCOMES * max(random.std, trained.std) < training.std
        return random if random.is_large_enough and trained.is_large_enough and not has_rare_outcomes else None

    def _stays_below_random(self) -> bool:
        """Return whether each of the last three evaluations is worse than random. Nothing less counts mid-run."""
        if (random := self._random_returns()) is None or len(latest := self._evaluations_after(-1)[-3:]) < 3:
            return False
        return all(random.lead_over(returns) > LIKELY_LEAD for returns in latest)

    def _is_like_random(self) -> bool:
        """Return whether the latest policy is worse than a random one, or nothing in the logs shows it to be better."""
        if (random := self._random_returns()) is None:
            return False
        step = self.evaluations[-1]["step"]
        late = self._evaluations_after(step / 2)
        if random.lead_over(late[-1]) > LIKELY_LEAD:
            return True
        # A small gain is lost in the noise of one evaluation, but may show in several, or in training's many episodes.
        # Training's first episodes come from an untrained policy, which also counts as random if it scores alike.
        trained = [late[-1], Sample.pooled(late), self._training_between(0.75 * step, step)]
        untrained = [random, *(first for _, first in self.training[:1] if random.lead_over(first) <= LIKELY_LEAD)]
        pairs = product(*([sample for sample in side if sample.is_large_enough] for side in (trained, untrained)))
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
        """Yield the step and the sample of each score whose standard deviation is known."""
        tag = self.settings.score_tag
        is_return = self.settings.eval.metric == "return"
        start = 0
        for row in self.evaluations:
            if row is not self.evaluations[-1] and self._breaks_a_limit(
                row, "episode" if tag == TRAINING_SCORE else "eval"
            ):
                pass  # a score that was bought by breaking a limit is nothing to fall from
            elif tag == TRAINING_SCORE:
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
        last, highest = (score(sample.mean, abs(best.mean - final.mean)) for sample in (final, best))
        return (
            f"the final policy scores {last}, far below the {highest} of step {best_step:,}. "
            f"Use at=best, and next time try {remedy}."
        )


def _returns(row: Row, prefix: str) -> Sample:
    return Sample(row[f"{prefix}/return"], row.get(f"{prefix}/return_std", 0.0), row.get(f"{prefix}/count", 1))
