"""The one training loop: collect, update, then evaluate, log and save as they fall due."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from rltrain.callbacks.hooks import Hooks
from rltrain.collection.collector import Collector
from rltrain.data.rollout import Rollout
from rltrain.envs.episode_info import SUCCESS_MEASURES
from rltrain.envs.episode_table import joined
from rltrain.errors import RunError
from rltrain.evaluation.measures import episode_metrics, gives_success
from rltrain.learner.learner import Learner
from rltrain.monitoring.monitor import Monitor
from rltrain.progress import Progress
from rltrain.resume.snapshot import Snapshots
from rltrain.runs.metrics import Row
from rltrain.runtime.ranks import Ranks
from rltrain.setup.plan import Plan
from rltrain.system.exit_codes import PAUSED, SIGNALLED
from rltrain.system.signals import Interrupted, Signals

# It gets each row as it is logged, and stops the run by returning False.
RowCallback = Callable[[Row], object]


@dataclass
class Runner:
    """Only the first rank has a `monitor`, which evaluates and writes the logs."""

    plan: Plan
    learner: Learner
    collector: Collector
    hooks: Hooks
    snapshots: Snapshots
    monitor: Monitor | None
    signals: Signals
    ranks: Ranks
    progress: Progress
    callback: RowCallback | None
    launched: float  # when this launch began, on the monotonic clock

    def run(self) -> int:
        """Train until the run finishes (0) or stops early (its exit code)."""
        settings = self.plan.settings
        progress = self.progress
        horizon = self.plan.algo.horizon
        self.origin = time.monotonic() - progress.seconds
        self.saved_at = time.monotonic()
        self.collect_seconds = 0.0
        self.update_seconds = 0.0
        self.logged = progress.steps, progress.seconds
        self.has_curriculum = False
        self.failure: Exception | None = None  # in the user's code, and raised once the run is saved

        exit_code = self._after_update(progress.steps)
        while exit_code is None:
            self.learner.algorithm.advance(progress.steps, settings.total_steps)
            self.has_curriculum = self.collector.envs.set_progress(progress.steps, settings.total_steps)
            start = time.monotonic()
            try:
                rollout = self.collector.collect(horizon)
            except RunError:
                self.learner.check_finite()  # a loss that went NaN is the cause, if there is one
                raise
            collected = time.monotonic()
            self.learner.learn(rollout)
            if self.plan.device.type == "cuda":  # or the end of the update would be charged to acting
                torch.cuda.synchronize(self.plan.device)
            self.collect_seconds += collected - start
            self.update_seconds += time.monotonic() - collected
            previous = progress.steps
            progress.steps += self._count_steps(rollout)
            self.hooks.call("on_rollout", progress.steps, rollout)
            exit_code = self._after_update(previous)
        self._call_alone("on_end")
        self.hooks.raise_failure()
        return exit_code

    def _count_steps(self, rollout: Rollout) -> int:
        """On all ranks. A step counts once, however many agents act."""
        if self.plan.spaces.has_idle_steps:
            return int(self.ranks.sum(torch.tensor(rollout.count_transitions())))
        return rollout.reward.shape[:2].numel() * self.ranks.count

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
        self.learner.context.compiler.check_guards()
        if self.monitor:
            self.monitor.tick(progress, now)

        score = progress.score if progress.metric == settings.eval.metric else None
        solved = progress.eval_step == progress.steps and settings.is_solved(progress.eval_return, score)
        out_of_time = settings.max_minutes is not None and now - self.launched > 60 * settings.max_minutes
        paused = told_to_stop or self.hooks.wants_stop or out_of_time
        paused |= progress.steps >= (settings.stop_at_step or torch.inf)
        minutes = settings.checkpoint.every_minutes
        saving = (
            self.signals.save or due(settings.checkpoint.every) or bool(minutes and now - self.saved_at > 60 * minutes)
        )

        finished = (spent or solved) and progress.unevaluated_row is None
        decisions = finished, self.signals.stop, paused, saving, bool(self.failure or self.hooks.failure)
        finish, signal_number, pause, save, failed = self._agree(*decisions)
        exit_code = 0 if finish else SIGNALLED + signal_number if signal_number else PAUSED if pause else None
        if save or failed or exit_code is not None:
            self._save()
            stops, failed = self._agree(self.hooks.wants_stop, failed or bool(self.hooks.failure))  # in on_checkpoint
            exit_code = PAUSED if stops and exit_code is None else exit_code
        if failed:
            raise self.failure or self.hooks.failure or RunError("another rank failed.")
        return exit_code

    def _save(self) -> None:
        with self.signals.saving():
            self.snapshots.save(self.progress)
        self.saved_at = time.monotonic()
        if self.ranks.is_main:
            self._call_alone("on_checkpoint", self.snapshots.store.path(self.progress.steps))

    def _call_alone(self, hook: str, *arguments: object) -> None:
        """For a hook that follows a checkpoint, so that what it logs cannot wait for the next row."""
        logged = self.hooks.call_alone(hook, self.progress.steps, *arguments)
        if logged and self.monitor:
            self.monitor.metrics.write({"step": self.progress.steps} | logged)

    def _take_row(self) -> Row:
        """What has happened since the previous row."""
        self.snapshots.check_weights()
        progress = self.progress
        collector = self.collector
        metric = self.plan.settings.eval.metric
        episodes = joined(self.ranks.gather(collector.take_episodes()))
        progress.gives_success |= gives_success(episodes)
        row: Row = {"step": progress.steps}
        row |= episode_metrics(
            "episode", episodes, self.plan.spaces, progress.gives_success or metric in SUCCESS_MEASURES
        )
        if self.monitor:
            self.monitor.missing.notice(episodes, row, collector.envs.info_names)
        progress.note_training_episodes(episodes)
        progress.count_toward_score(row, metric)
        row |= collector.take_log() | self.learner.report()
        row |= self._reward_metrics(has_q="train/mean_q" in row)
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

    def _reward_metrics(self, has_q: bool) -> Row:
        """Return the mean reward since the previous row, and the largest that a critic of Q can have learned from."""
        progress = self.progress
        steps = progress.steps - progress.row_step
        progress.row_step = progress.steps
        if self.plan.algo.is_offline or not steps:
            return {}
        totals, largest = zip(*self.ranks.gather(self.collector.rewards.take()))
        agents = self.plan.spaces.num_agents
        metrics = {"train/reward_per_step": sum(totals) / (steps * agents)}
        if has_q:  # a team's critic may learn from the sum over its agents
            metrics["train/max_reward"] = max(largest) * agents * float(self.learner.algorithm.normalize_reward.scale())
        return metrics

    def _evaluate(self, row: Row) -> Row | None:
        """The row with the evaluation's results. None if it failed or was cut short, and so is left to a resume."""
        progress = self.progress
        self.learner.check_finite()
        results = None
        try:
            with self.signals.interruptible():
                results = self.monitor.evaluate(progress) if self.monitor else None
        except Interrupted:
            pass
        except Exception as error:
            self.failure = error
        if (results := self.ranks.gather(results)[0]) is None:
            return None
        progress.unevaluated_row = None
        progress.eval_step = progress.steps
        progress.eval_return = results.get("eval/return")
        settings = self.plan.settings
        training_score = progress.take_training_score()
        results = results if settings.eval.episodes else training_score
        if results:
            progress.score = results.get(settings.score_tag)
            progress.metric = settings.eval.metric
            # Under a curriculum, training episodes from different stages do not compare, and the latest counts.
            is_new_stage = self.has_curriculum and not settings.eval.episodes
            if is_new_stage:
                progress.scored_since = progress.steps
            if self.monitor and progress.score is not None:
                self.snapshots.save_if_best(progress, is_new_stage)
        row |= results
        if results:
            self.hooks.call("on_evaluation", progress.steps, row)
        return row

    def _report(self, row: Row) -> bool:
        """Returns whether the callback asks for a stop."""
        row |= self.hooks.take_log()
        self.hooks.call("on_log", self.progress.steps, row)
        row |= self.hooks.take_log()
        if self.monitor is None:
            return False
        self.monitor.write(row, self.progress)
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
