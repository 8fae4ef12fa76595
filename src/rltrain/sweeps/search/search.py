"""A hyperparameter search on Optuna.

Pruning uses exact resume: a trial's runs stop at an evaluation, and continue unless the trial is pruned. So it works
the same under every launcher, and only this process opens the study.
"""

import math
import statistics
from typing import Any

from rltrain.checkpoint.archive import read_plain_entry
from rltrain.checkpoint.store import Checkpoints
from rltrain.errors import InputError
from rltrain.runs.folder import RunFolder
from rltrain.seeding import derive_env_seed
from rltrain.sweeps.board import score_name
from rltrain.sweeps.jobs import Job, describe
from rltrain.sweeps.search.sampler import Point, Space, next_point
from rltrain.sweeps.search.spec import SearchSpec
from rltrain.sweeps.search.study import open_study
from rltrain.sweeps.search.winner import announce_winner
from rltrain.sweeps.sweep import Executor, Sweep
from rltrain.system.exit_codes import PAUSED
from rltrain.system.imports import import_extra
from rltrain.system.terminal import counted, say, score, show, table

TRIALS_BEFORE_PRUNING = 3  # the median of fewer finished trials is too noisy to prune by
FAILURES_TO_GIVE_UP = 3
BEYOND_ANY_SCORE = 1e30  # Optuna's pruner cannot take the median of infinities
SCORE_OVER_A_LIMIT = "score_over_a_limit"  # an attribute of a trial whose value is therefore not its score


class Search:
    def __init__(self, sweep: Sweep) -> None:
        self.optuna = import_extra("optuna", "search")
        self.optuna.logging.set_verbosity(self.optuna.logging.ERROR)
        self.sweep = sweep
        self.settings = sweep.settings
        self.spec = SearchSpec(sweep)
        self.jobs: dict[int, list[Job]] = {}

    def run(self) -> int:
        spec = self.spec
        executor = self.sweep.open([spec.first_job.place], spec.trials * len(spec.seeds))
        with open_study(self.sweep.root, self.settings.eval.goal) as self.study:
            self.study.pruner = self.optuna.pruners.MedianPruner(TRIALS_BEFORE_PRUNING)
            spec.attach(self.study)
            self.space = Space(spec.space)
            size = f"{counted(spec.trials, 'trial')} of {counted(len(spec.seeds), 'seed')}"
            say(f"{size} in {self.sweep.root}, over {', '.join(spec.space)}")
            return self._run_trials(executor)

    def _run_trials(self, executor: Executor) -> int:
        """Run trials in rounds, which the study records so that a rerun decides as an unbroken search would."""
        written_off = self.study.user_attrs.get("written_off", 0)  # the first trials, if all of them failed
        while targets := self._unfinished_round() or self._next_round(written_off):
            targets = {trial: target for trial, target in targets.items() if self._plan_jobs(trial, target)}
            exit_code = executor.run(self._jobs_short_of(targets))
            if not exit_code and any(job.folder.status() != "failed" for job in self._jobs_short_of(targets)):
                exit_code = PAUSED
            if exit_code:
                self.sweep.say_how_to_continue()
                return exit_code
            for trial in list(targets):
                self._judge(trial)
                del targets[trial]
                self._record_round(targets)
            if self._gives_up(written_off):
                return 1
        return self._conclude()

    def _gives_up(self, written_off: int) -> bool:
        failed = len(self._in_state("FAIL"))
        if failed < len(self.study.trials):
            return False
        if failed < written_off + min(FAILURES_TO_GIVE_UP, self.spec.trials) and self._next_point(written_off):
            return False
        self.study.set_user_attr("written_off", failed)
        say("Every trial so far has failed, so none is counted. Mend the cause first.", "red")
        self.sweep.say_how_to_continue()
        return True

    def _running(self) -> list[Any]:
        return [self.optuna.trial.Trial(self.study, trial._trial_id) for trial in self._in_state("RUNNING")]

    def _unfinished_round(self) -> dict[Any, int]:
        targets = dict(self.study.user_attrs.get("round", []))
        return {trial: int(targets[trial.number]) for trial in self._running() if trial.number in targets}

    def _next_round(self, written_off: int) -> dict[Any, int]:
        """Start trials until they fill `jobs`, and return the step that each running trial trains to."""
        width = math.ceil(self.settings.jobs / len(self.spec.seeds))
        while len(self._in_state("RUNNING")) < width and len(self.study.trials) < self.spec.trials + written_off:
            if (point := self._next_point(written_off)) is None:
                break
            # This is one line of the journal, so a kill leaves the whole trial or none of it.
            self.study.add_trial(
                self.optuna.trial.create_trial(
                    state=self.optuna.trial.TrialState.RUNNING,
                    params=point,
                    distributions=self.space.distributions,
                    user_attrs={"settings": self.space.spell(point)},
                )
            )
        targets = {trial: self._next_target(trial) for trial in self._running()}
        self._record_round(targets)
        return targets

    def _record_round(self, targets: dict[Any, int]) -> None:
        record = [[trial.number, target] for trial, target in targets.items()]
        if record != self.study.user_attrs.get("round", []):
            self.study.set_user_attr("round", record)

    def _next_point(self, written_off: int) -> Point | None:
        # The sampler is seeded by the trial's number, so that a rerun does not draw the first trials again.
        seed = derive_env_seed(self.settings.seed, "search", len(self.study.trials))
        random_trials = min(10, 2 + self.spec.trials // 3)
        return next_point(self.space, self.study.trials[written_off:], self.settings.eval.goal, seed, random_trials)

    def _jobs_short_of(self, targets: dict[Any, int]) -> list[Job]:
        pairs = [(job, target) for trial, target in targets.items() for job in self.jobs[trial.number]]
        return [job for job, target in pairs if job.folder.status() == "failed" or not self._has_reached(job, target)]

    def _in_state(self, state: str) -> list[Any]:
        return [trial for trial in self.study.trials if trial.state.name == state]

    def _next_target(self, trial: Any) -> int:
        """Return the step to train to: the next evaluation, or the end while no trial can be pruned."""
        if not self.settings.search.prune or len(self._in_state("COMPLETE")) < TRIALS_BEFORE_PRUNING:
            return self.spec.total_steps
        reported = self.study.trials[trial.number].last_step or 0
        return min((reported + 1) * self.spec.eval_every, self.spec.total_steps)

    def _plan_jobs(self, trial: Any, target: int) -> bool:
        """Prepare a trial's jobs. If its values are not allowed together, fail it and return False."""
        values = trial.user_attrs["settings"]
        planned = self.jobs.get(trial.number)
        jobs = []
        try:
            for index, seed in enumerate(self.spec.seeds):
                overrides = [
                    *self.spec.overrides(values),
                    f"seed={seed}",
                    f"eval.every={self.spec.eval_every}",
                    f"stop_at_step={target}",
                ]
                job = self.sweep.compose(overrides, trial.number * len(self.spec.seeds) + index)
                if planned:
                    folder = planned[index].folder
                else:
                    name = f"trial-{trial.number:03d}_seed-{seed}"
                    folder = self.sweep.folders.claim(job.request, values | {"seed": seed}, job.place, name)
                self.sweep.assign_folder(job, folder)
                job.prepare_folder()
                jobs.append(job)
        except InputError as error:
            self._tell(trial, "FAIL", f"failed: {error}")
            return False
        if not planned:
            trial.set_user_attr("folder", jobs[0].name)
        self.jobs[trial.number] = jobs
        return True

    def _has_reached(self, job: Job, target: int) -> bool:
        """Return whether the job has trained to this step and evaluated it. It may have stopped between the two."""
        if job.is_finished() or target == self.spec.total_steps:
            return job.is_finished()
        saved = Checkpoints(job.folder.checkpoints)
        latest = max(saved.steps(), default=0)
        return latest >= target and not read_plain_entry(saved.path(latest), "unevaluated_row")

    def _judge(self, trial: Any) -> None:
        """Report the trial's evaluations, and end it if it has failed, finished or is pruned."""
        jobs = self.jobs[trial.number]
        if any(job.folder.status() == "failed" for job in jobs):
            self._tell(trial, "FAIL", "failed")
            return
        curves = [job.scores() for job in jobs]
        if not all(curves) or any(job.lacks_final_score() for job in jobs):
            self._tell(trial, "FAIL", f"failed: it ended with no {self.settings.score_tag}")
            return
        reported = self.study.trials[trial.number].intermediate_values
        every = self.spec.eval_every
        reached = max(job.folder.read_summary()["steps"] for job in jobs)
        violations = [job.violations() for job in jobs]

        def results_at(least_step: float) -> tuple[float, float]:
            """Return the seeds' mean score and mean violation. A run that met stop_at keeps its last ones."""
            points = [next((point for point in curve if point[0] >= least_step), curve[-1]) for curve in curves]
            excesses = [by_step[step] for by_step, (step, _) in zip(violations, points)]
            return statistics.fmean(value for _, value in points), statistics.fmean(excesses)

        for rung in range(1, reached // every + 1):
            if rung not in reported:
                trial.report(self._objective(*results_at(rung * every)), rung)
        mean, excess = results_at(math.inf)
        result = score(mean) + (", over a limit" if excess else "")
        if all(job.is_finished() for job in jobs):
            if excess:
                trial.set_user_attr(SCORE_OVER_A_LIMIT, mean)
            self._tell(trial, "COMPLETE", f"scored {result}", self._objective(mean, excess))
        elif trial.should_prune():
            self._tell(trial, "PRUNED", f"pruned at step {reached:,} with {result}")

    def _objective(self, mean: float, violation: float) -> float:
        """Return the value that Optuna ranks by. Over a limit, it is worse than any score."""
        if not violation:
            return mean
        return (-1 if self.settings.eval.goal == "max" else 1) * BEYOND_ANY_SCORE * (1 + min(violation, 1e6))

    def _tell(self, trial: Any, state: str, outcome: str, value: float | None = None) -> None:
        self.study.tell(trial, value, self.optuna.trial.TrialState[state])
        say(f"trial {trial.number} ({describe(trial.user_attrs['settings'])}) {outcome}", "bold")

    def _conclude(self) -> int:
        ranked = sorted(
            self._in_state("COMPLETE"), key=lambda trial: trial.value, reverse=self.settings.eval.goal == "max"
        )
        pruned = len(self._in_state("PRUNED"))
        failed = len(self._in_state("FAIL"))
        say(f"\n{counted(len(ranked), 'trial')} finished, {pruned} pruned, {failed} failed.")
        if len(self.study.trials) - self.study.user_attrs.get("written_off", 0) < self.spec.trials:
            say("That is every setting in the space.")
        if not ranked:
            return 1
        rows = [[trial.number, _score_text(trial), *trial.user_attrs["settings"].values()] for trial in ranked[:10]]
        numeric = "trial", score_name(self.settings)
        show(table([*numeric, *ranked[0].user_attrs["settings"]], rows, numeric))
        if SCORE_OVER_A_LIMIT in ranked[0].user_attrs:
            say("\nNo trial has met the constraints on every seed. The best is the one that came closest.", "yellow")
        announce_winner(self.sweep, self.spec.overrides(ranked[0].user_attrs["settings"]))
        say(f"Next: rltrain report {RunFolder(self.sweep.root).quoted}")
        return 0


def _score_text(trial: Any) -> str:
    over = trial.user_attrs.get(SCORE_OVER_A_LIMIT)
    return score(trial.value) if over is None else f"{score(over)}, over a limit"
