"""The one training loop: collect, update, then evaluate, log and save as they fall due."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from rltrain.engine.ranks import Ranks
from rltrain.errors import RunError
from rltrain.runs.metrics import Row
from rltrain.system.exit_codes import PAUSED, SIGNALLED
from rltrain.system.signals import Interrupted, Signals
from rltrain.training.collector import Collector
from rltrain.training.evaluation import episode_metrics
from rltrain.training.learner import Learner
from rltrain.training.monitor import Monitor
from rltrain.training.plan import Plan
from rltrain.training.snapshot import Progress, Snapshots

Callback = Callable[[Row], object]


@dataclass
class Runner:
    """Only the first rank has a `monitor`, which evaluates and writes the logs."""

    plan: Plan
    learner: Learner
    collector: Collector
    snapshots: Snapshots
    monitor: Monitor | None
    signals: Signals
    ranks: Ranks
    progress: Progress
    callback: Callback | None
    launched: float  # when this launch began, on the monotonic clock

    def run(self) -> int:
        """Train until the run finishes (0) or stops early (its exit code)."""
        settings = self.plan.settings
        progress = self.progress
        horizon = self.plan.algo.horizon
        rollout_steps = horizon * self.plan.num_envs * self.ranks.count
        self.origin = time.monotonic() - progress.seconds
        self.saved_at = time.monotonic()
        self.collect_seconds = 0.0
        self.update_seconds = 0.0
        self.logged = progress.steps, progress.seconds
        self.failure: Exception | None = None  # in the user's code, and raised once the run is saved

        exit_code = self._after_update(progress.steps)
        while exit_code is None:
            self.learner.algorithm.advance(progress.steps, settings.total_steps)
            start = time.monotonic()
            try:
                rollout = self.collector.collect(horizon)
            except RunError:
                self.learner.check_finite()  # a loss that went NaN is the cause, if there is one
                raise
            collected = time.monotonic()
            self.learner.learn(rollout)
            self.collect_seconds += collected - start
            self.update_seconds += time.monotonic() - collected
            progress.steps += rollout_steps
            exit_code = self._after_update(progress.steps - rollout_steps)
        return exit_code

    def _after_update(self, previous: int) -> int | None:
        settings = self.plan.settings
        progress = self.progress
        now = time.monotonic()
        progress.seconds = now - self.origin

        def due(period: int | None) -> bool:
            return period is not None and previous // period < progress.steps // period

        spent = progress.steps >= settings.total_steps
        evaluating = due(settings.eval.every or math.ceil(settings.total_steps / 10))
        evaluating |= spent and progress.eval_step != progress.steps
        row = None
        if evaluating and progress.unevaluated_row is None:
            progress.unevaluated_row = self._take_row()
            if spent and settings.eval.episodes:  # an env may even kill the process
                self._save()
        if progress.unevaluated_row is not None:
            row = self._evaluate(progress.unevaluated_row)
        elif due(settings.log.every):
            row = self._take_row()
        told_to_stop = row is not None and self._report(row)
        if self.monitor:
            self.monitor.tick(progress, now)

        solved = settings.stop_at_return is not None and progress.eval_step == progress.steps
        solved = solved and (progress.eval_return or 0) >= (settings.stop_at_return or 0)
        out_of_time = settings.max_minutes is not None and now - self.launched > 60 * settings.max_minutes
        paused = told_to_stop or out_of_time or progress.steps >= (settings.stop_at_step or torch.inf)
        minutes = settings.checkpoint.every_minutes
        saving = (
            self.signals.save or due(settings.checkpoint.every) or bool(minutes and now - self.saved_at > 60 * minutes)
        )

        finished = (spent or solved) and progress.unevaluated_row is None
        decisions = finished, self.signals.stop, paused, saving, self.failure is not None
        finish, signal_number, pause, save, failed = self._agree(*decisions)
        exit_code = 0 if finish else SIGNALLED + signal_number if signal_number else PAUSED if pause else None
        if save or failed or exit_code is not None:
            self._save()
        if failed:
            raise self.failure or RunError("the first rank failed.")
        return exit_code

    def _save(self) -> None:
        with self.signals.saving():
            self.snapshots.save(self.progress)
        self.saved_at = time.monotonic()

    def _take_row(self) -> Row:
        """What has happened since the previous row."""
        progress = self.progress
        collector = self.collector
        episodes = [episode for found in self.ranks.gather(collector.episodes) for episode in found]
        collector.episodes = []
        row = {"step": progress.steps} | episode_metrics("episode", episodes, self.plan.spaces) | self.learner.report()
        if progress.steps > self.logged[0]:
            row["time/steps_per_second"] = (progress.steps - self.logged[0]) / (progress.seconds - self.logged[1])
        row |= {
            "time/seconds": progress.seconds,
            "time/env_seconds": collector.env_seconds,
            "time/act_seconds": self.collect_seconds - collector.env_seconds,
            "time/update_seconds": self.update_seconds,
        }
        self.logged = progress.steps, progress.seconds
        collector.env_seconds = self.collect_seconds = self.update_seconds = 0.0
        return row

    def _evaluate(self, row: Row) -> Row | None:
        """The row with the evaluation's results. None if it failed or was cut short, and so is left to a resume."""
        progress = self.progress
        self.learner.check_finite()
        results = None
        try:
            with self.signals.interruptible():
                results = self.monitor.evaluate(progress.steps) if self.monitor else None
        except Interrupted:
            pass
        except Exception as error:
            self.failure = error
        if (results := self.ranks.gather(results)[0]) is None:
            return None
        progress.unevaluated_row = None
        progress.eval_step = progress.steps
        progress.eval_return = results.get("eval/return")
        if self.monitor and results:
            self.snapshots.save_if_best(progress)
        return row | results

    def _report(self, row: Row) -> bool:
        """Returns whether the callback asks for a stop."""
        if self.monitor is None:
            return False
        self.monitor.write(row)
        try:
            answer = self.callback(row) if self.callback else None
        except Exception as error:
            self.failure = error
            return False
        return answer is not None and not answer

    def _agree(self, *decisions: int) -> tuple[int, ...]:
        """A decision that one rank made alone would hang the others."""
        if self.ranks.count == 1:
            return decisions
        table = torch.zeros(self.ranks.count, len(decisions), dtype=torch.int64)
        table[self.ranks.rank] = torch.tensor([int(decision) for decision in decisions])
        return tuple(self.ranks.sum(table).amax(0).tolist())
