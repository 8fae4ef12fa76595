"""The one training loop: collect, update, then evaluate, log and save as each falls due."""

import math
import time
from dataclasses import dataclass

import torch

from rltrain.callbacks.hooks import Hooks
from rltrain.collection.collector import Collector
from rltrain.data.rollout import Rollout
from rltrain.errors import RunError
from rltrain.learner.learner import Learner
from rltrain.monitoring.monitor import Monitor
from rltrain.monitoring.rows import RowBuilder
from rltrain.progress import Progress
from rltrain.resume.snapshot import Snapshots
from rltrain.runs.metrics import Row
from rltrain.setup.plan import Plan
from rltrain.system.exit_codes import PAUSED, SIGNALLED
from rltrain.system.signals import Interrupted, Signals


@dataclass
class Runner:
    plan: Plan
    learner: Learner
    collector: Collector
    hooks: Hooks
    snapshots: Snapshots
    signals: Signals
    progress: Progress
    launched_at: float  # on the monotonic clock
    monitor: Monitor | None = None  # only the first rank has one, which evaluates and writes the logs

    def run(self) -> int:
        """Train until the run finishes or stops early, and return the exit code."""
        self.settings = self.plan.settings
        self.ranks = self.learner.context.ranks
        self.eval_every = self.settings.eval.every or math.ceil(self.settings.total_steps / 10)
        self.rows = RowBuilder(self.plan, self.learner, self.collector, self.progress)
        self.clock_origin = time.monotonic() - self.progress.seconds
        self.saved_at = time.monotonic()
        self.previous_steps = self.progress.steps  # before the latest update
        self.has_curriculum = False
        self.evaluation_error: Exception | None = None  # it is raised once the run is saved

        while (exit_code := self._after_update()) is None:
            self._collect_and_update()
        self._call_after_save("on_end")
        self.hooks.raise_failure()
        return exit_code

    def _collect_and_update(self) -> None:
        progress = self.progress
        self.learner.algorithm.advance(progress.steps, self.settings.total_steps)
        self.has_curriculum = self.collector.envs.set_progress(progress.steps, self.settings.total_steps)
        start = time.monotonic()
        try:
            rollout = self.collector.collect(self.plan.algo.horizon)
        except RunError:
            self.learner.check_finite()  # if a loss has become NaN, that is the real cause
            raise
        collected = time.monotonic()
        self.learner.learn(rollout)
        if self.plan.device.type != "cpu":  # or the end of the update would be timed as acting
            torch.get_device_module(self.plan.device).synchronize()
        self.rows.collect_seconds += collected - start
        self.rows.update_seconds += time.monotonic() - collected
        self.previous_steps = progress.steps
        progress.steps += self._count_steps(rollout)
        self.hooks.call("on_rollout", progress.steps, rollout)

    def _count_steps(self, rollout: Rollout) -> int:
        """Return the env steps of all ranks. A step counts once, however many agents act in it."""
        if self.plan.spaces.has_idle_steps:
            return int(self.ranks.sum(torch.tensor(rollout.count_transitions())))
        return rollout.reward.shape[:2].numel() * self.ranks.count

    def _after_update(self) -> int | None:
        """Do whatever is due, and return an exit code if the run ends here."""
        now = time.monotonic()
        self.progress.seconds = now - self.clock_origin
        if self._should_evaluate():
            self._evaluate()
        elif self._is_due(self.settings.log.every):
            self._log(self._take_row())
        self.learner.context.compiler.check_guards()
        if self.monitor:
            self.monitor.tick(self.progress, now)

        failure = self.evaluation_error or self.hooks.failure
        finishes, signal_number, pauses, saves, has_failed = self._agree(
            self._has_finished(), self.signals.stop, self._should_pause(now), self._should_save(now), bool(failure)
        )
        if not (finishes or signal_number or pauses or saves or has_failed):
            return None
        self._save()
        # A callback may have stopped the run, or failed, in on_checkpoint.
        pauses, has_failed = self._agree(pauses or self.hooks.wants_stop, has_failed or bool(self.hooks.failure))
        if has_failed:
            raise self.evaluation_error or self.hooks.failure or RunError("another rank failed.")
        if finishes:
            return 0
        if signal_number:
            return SIGNALLED + signal_number
        return PAUSED if pauses else None

    def _is_due(self, period: int | None) -> bool:
        """Return whether the latest update has reached or passed a multiple of `period` steps."""
        return period is not None and self.previous_steps // period < self.progress.steps // period

    def _should_evaluate(self) -> bool:
        progress = self.progress
        lacks_final_score = progress.steps >= self.settings.total_steps and progress.eval_step != progress.steps
        return lacks_final_score or progress.unevaluated_row is not None or self._is_due(self.eval_every)

    def _has_finished(self) -> bool:
        progress = self.progress
        if progress.unevaluated_row is not None:
            return False
        if progress.steps >= self.settings.total_steps:
            return True
        score = progress.score if progress.metric == self.settings.eval.metric else None
        is_solved = self.settings.is_solved(progress.eval_return, score, progress.costs)
        return progress.eval_step == progress.steps and is_solved

    def _should_pause(self, now: float) -> bool:
        minutes = self.settings.max_minutes
        is_out_of_time = minutes is not None and now - self.launched_at > 60 * minutes
        is_at_stop = self.progress.steps >= (self.settings.stop_at_step or math.inf)
        return is_out_of_time or is_at_stop or self.hooks.wants_stop

    def _should_save(self, now: float) -> bool:
        checkpoint = self.settings.checkpoint
        is_overdue = now - self.saved_at > 60 * (checkpoint.every_minutes or math.inf)
        return is_overdue or self.signals.save or self._is_due(checkpoint.every)

    def _agree(self, *decisions: int) -> tuple[int, ...]:
        """Return each decision's maximum over the ranks. A rank that acted alone would leave the others waiting."""
        if self.ranks.count == 1:
            return decisions
        table = torch.zeros(self.ranks.count, len(decisions), dtype=torch.int64)
        table[self.ranks.rank] = torch.tensor([int(decision) for decision in decisions])
        return tuple(self.ranks.sum(table).amax(0).tolist())

    def _save(self) -> None:
        with self.signals.saving():
            self.snapshots.save(self.progress)
        self.saved_at = time.monotonic()
        if self.ranks.is_main:
            self._call_after_save("on_checkpoint", self.snapshots.store.path(self.progress.steps))

    def _call_after_save(self, hook: str, *arguments: object) -> None:
        """Call a hook, and write what it logs at once, since the checkpoint does not hold that for the next row."""
        logged = self.hooks.call_for_own_row(hook, self.progress.steps, *arguments)
        if logged and self.monitor:
            self.monitor.metrics.write({"step": self.progress.steps} | logged)

    def _take_row(self) -> Row:
        self.snapshots.check_weights()
        return self.rows.take(self.monitor.missing if self.monitor else None)

    def _log(self, row: Row) -> None:
        row |= self.hooks.take_log()
        self.hooks.call("on_log", self.progress.steps, row)
        row |= self.hooks.take_log()
        if self.monitor:
            self.monitor.write(row, self.progress)

    def _evaluate(self) -> None:
        """Evaluate, and log the results with this step's row. If that fails or is interrupted, a resume does it."""
        progress = self.progress
        if (row := progress.unevaluated_row) is None:
            row = progress.unevaluated_row = self._take_row()
            if progress.steps >= self.settings.total_steps and self.settings.eval.episodes:
                self._save()  # an evaluation env may even kill the process
        self.learner.check_finite()
        # No checkpoint holds scheduled values such as ε, so they are set as a resumed run and a loaded policy set them.
        self.learner.algorithm.advance(progress.steps, self.settings.total_steps)
        results = None
        try:
            with self.signals.interruptible():
                results = self.monitor.evaluate(progress) if self.monitor else None
        except Interrupted:
            pass
        except Exception as error:
            self.evaluation_error = error
        if (results := self.ranks.gather(results)[0]) is None:
            return
        progress.unevaluated_row = None
        progress.eval_step = progress.steps
        progress.eval_return = results.get("eval/return")
        training_score = progress.take_training_score()
        if results := results if self.settings.eval.episodes else training_score:
            row |= results
            self._record_score(row)
            self.hooks.call("on_evaluation", progress.steps, row)
        self._log(row)

    def _record_score(self, results: Row) -> None:
        progress = self.progress
        progress.score = results.get(self.settings.score_tag)
        progress.metric = self.settings.eval.metric
        progress.costs = self.settings.costs_in(results)
        # Training episodes from different stages of a curriculum cannot be compared, so the latest score counts.
        is_new_stage = self.has_curriculum and not self.settings.eval.episodes
        if is_new_stage:
            progress.scored_since = progress.steps
        if self.monitor and progress.score is not None:
            self.snapshots.save_if_best(progress, regardless_of_score=is_new_stage)
