"""Evaluates a run's policy and its baselines during training, and decides whether the policy acts greedily."""

import math
from functools import partial

from rltrain.algorithms.base import Algorithm
from rltrain.algorithms.off_policy.base import OffPolicy
from rltrain.envs.batched.filming import Film
from rltrain.envs.episode_info import SUCCESS_MEASURES
from rltrain.envs.scripts.script import Script
from rltrain.envs.vector import Episode
from rltrain.envs.wrappers.stack import stack_for
from rltrain.errors import InputError, RunError
from rltrain.evaluation.baselines import Baselines
from rltrain.evaluation.evaluator import Evaluator, film
from rltrain.evaluation.measures import MissingMeasures, episode_metrics
from rltrain.evaluation.sampling_trial import SamplingTrial
from rltrain.evaluation.significance import Sample
from rltrain.evaluation.videos import save_video
from rltrain.progress import Progress
from rltrain.runs.folder import RunFolder
from rltrain.runs.limits import broken_limits, costs_in
from rltrain.runs.metrics import Row
from rltrain.seeding import derive_seed
from rltrain.setup.plan import Plan


class Scorer:
    def __init__(
        self, plan: Plan, algorithm: Algorithm, folder: RunFolder, missing: MissingMeasures, progress: Progress
    ) -> None:
        self.plan = plan
        self.settings = plan.settings
        self.algorithm = algorithm
        self.folder = folder
        self.missing = missing
        self.baselines = Baselines(plan, progress)
        self.evaluator = build_evaluator(plan)
        self.films: dict[bool, Film] = {}  # of a simulator's latest evaluation, by whether it was deterministic

    def evaluate(self, progress: Progress) -> Row:
        """Evaluate, and return the row to log. `progress.deterministic` is set last, since a signal may interrupt."""
        seed = derive_seed(self.settings.eval.seed, "evaluation")
        episodes, deterministic, results = self._play(seed, progress)
        results |= self._metrics(episodes, progress)
        self.missing.notice(episodes, results, self.evaluator.envs.info_names)
        self._film(seed, deterministic, progress)
        results |= self.baselines.score(self.evaluator, seed, progress, partial(self._metrics, progress=progress))
        progress.deterministic = deterministic
        return results

    def _play(self, seed: int, progress: Progress) -> tuple[list[Episode], bool, Row]:
        """Return the policy's episodes, whether it is deterministic, and the scores of any sampling trial."""

        def play(deterministic: bool, number: int = 0) -> list[Episode]:
            round_seed = derive_seed(seed, "round", number) if number else seed
            episodes = self.evaluator.evaluate(
                self.algorithm, self.evaluator.match(round_seed, deterministic), progress, not number
            )
            if self.evaluator.film:
                self.films[deterministic] = self.evaluator.film
            return episodes

        if (chosen := self.settings.eval.deterministic) != "auto":
            return play(chosen), chosen, {}
        greedy = play(True)
        sign = 1 if self.settings.eval.goal == "max" else -1
        training = [Episode(*episode) for episode in progress.latest_episodes]
        trial = SamplingTrial(play, partial(self._scores, progress=progress, sign=sign), training)
        # Training's episodes can mislead, as under a curriculum, so the last evaluation always tries sampling.
        is_last = progress.steps >= self.settings.total_steps
        is_due = is_last or not progress.deterministic or trial.is_promising(greedy)
        is_warming_up = isinstance(self.algorithm, OffPolicy) and self.algorithm.warming_up  # it then acts at random
        breaks_a_limit = self._breaks_a_limit(greedy)
        if is_warming_up or not (breaks_a_limit or (is_due and trial.can_decide(greedy))):
            return greedy, True, {}
        sampled, is_better = (play(False), True) if breaks_a_limit else trial.run(greedy)
        is_better = is_better and not self._breaks_a_limit(sampled)
        scores = {
            "eval/greedy_score": Sample.of(self._scores(greedy, progress)).mean,
            "eval/sampled_score": Sample.of(self._scores(sampled, progress)).mean,
        }
        return sampled if is_better else greedy, not is_better, scores

    def _breaks_a_limit(self, episodes: list[Episode]) -> bool:
        limits = self.settings.constraints
        return bool(
            limits and broken_limits(costs_in(episode_metrics("eval", episodes, self.plan.spaces), limits), limits)
        )

    def _scores(self, episodes: list[Episode], progress: Progress, sign: int = 1) -> list[float]:
        """Return `eval.metric` for each episode that has it."""
        tag = self.settings.score_tag
        rates_success = self._rates_success(progress)
        rows = (episode_metrics("eval", [episode], self.plan.spaces, rates_success) for episode in episodes)
        return [sign * row[tag] for row in rows if math.isfinite(row.get(tag, math.nan))]

    def _rates_success(self, progress: Progress) -> bool:
        return progress.gives_success or self.settings.eval.metric in SUCCESS_MEASURES

    def _metrics(self, episodes: list[Episode], progress: Progress) -> Row:
        metrics = episode_metrics("eval", episodes, self.plan.spaces, self._rates_success(progress))
        if self.settings.eval.metric != "return" and (scores := self._scores(episodes, progress)):
            metrics["eval/score_std"] = Sample.of(scores).std
        return metrics

    def _film(self, seed: int, deterministic: bool, progress: Progress) -> None:
        films, self.films = self.films, {}
        if films:
            save_video(self.folder, progress.steps, films[deterministic].result)
        elif recorder := self.plan.video_recorder:
            play = partial(film, recorder, self.algorithm, self.evaluator.match(seed, deterministic))
            save_video(self.folder, progress.steps, play)

    def close(self) -> None:
        self.evaluator.close()


def build_evaluator(plan: Plan, players: tuple[Script, ...] = ()) -> Evaluator:
    settings = plan.settings
    has_same_wrappers = stack_for("eval", settings.wrappers) == stack_for("train", settings.wrappers)
    is_alike = not settings.eval.kwargs and has_same_wrappers
    try:
        return Evaluator(settings, plan.spaces, plan.threads, str(plan.device), is_alike, players=players)
    except (InputError, RunError) as error:
        if not error.__cause__:  # rltrain raised it, not the env
            raise
        remedy = "That was a further copy of the env, for evaluation. If there can be only one, add eval.episodes=0."
        raise type(error)(f"{error}\n{remedy}") from error
