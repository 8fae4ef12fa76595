"""One launch of a run, new or continued: it builds the run's parts, trains, and records how that ended."""

import logging
import os
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from rltrain.callbacks.base import Callback
from rltrain.callbacks.hooks import Hooks, build_callbacks
from rltrain.callbacks.run import Run
from rltrain.checkpoint.store import Checkpoints
from rltrain.collection.offline_collector import NoEnvs
from rltrain.config.request import Request
from rltrain.config.stored import write_settings
from rltrain.diagnostics.env_warnings import warn_of_env_settings
from rltrain.diagnostics.setting_warnings import warn_of_own_algorithm, warn_of_settings
from rltrain.envs.vector import VectorEnv
from rltrain.errors import InputError, RunError
from rltrain.learner.build import build_algorithm
from rltrain.learner.learner import Learner
from rltrain.monitoring.display import announce
from rltrain.monitoring.monitor import Monitor
from rltrain.networks.precision import MIN_BFLOAT16_WIDTH, layers_for_bfloat16
from rltrain.progress import Progress
from rltrain.resume.admission import admit
from rltrain.resume.changed_settings import ChangedSettings
from rltrain.resume.conditions import code_identity
from rltrain.resume.remedies import Remedies, describe_failure, explain_to_user
from rltrain.resume.snapshot import Snapshots
from rltrain.resume.variables import ENV_SET, record_of
from rltrain.resume.warm_start import take_weights
from rltrain.runs.folder import RunFolder, create_unique_folder
from rltrain.runtime.memory import OUT_OF_MEMORY, is_out_of_memory
from rltrain.runtime.ranks import Ranks
from rltrain.runtime.spinning import sharing_cores
from rltrain.seeding import derive_seed
from rltrain.setup.plan import Plan, make_plan
from rltrain.system.cudnn import exact_kernels
from rltrain.system.global_random import global_randomness
from rltrain.system.machine import keep_freed_memory
from rltrain.system.output import output_may_close
from rltrain.system.signals import Signals
from rltrain.system.terminal import logging_to, messages_on_screen
from rltrain.trackers.tracker import check_installed, forget_records, tracking
from rltrain.training.collectors import build_collector, opponent_scripts, teacher_script
from rltrain.training.runner import Runner
from rltrain.training.start import Caller, Mode, Start, settle_start

log = logging.getLogger("rltrain")

# Below this product of the weights and the samples in a batch, a second thread costs torch more than it saves.
WORK_FOR_THREADS = 2e7
COMMAND = Caller("command")


class LaunchResult(NamedTuple):
    summary: dict[str, Any]
    exit_code: int


def launch(request: Request, caller: Caller = COMMAND) -> LaunchResult:
    ranks = Ranks.from_environment()
    with (
        output_may_close(),
        messages_on_screen(ranks.is_main),
        ranks.connected(),
        Signals() as signals,
        ExitStack() as stack,
    ):
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(torch.no_grad())
        admit(request)
        if request.settings.search.space and caller.kind != "sweep":
            raise InputError("a search runs many jobs: add -m.")
        try:
            return _Launch(request, caller, ranks, signals, stack, time.monotonic()).run()
        except (MemoryError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise InputError(OUT_OF_MEMORY) from error
            raise


@dataclass
class _Launch:
    request: Request
    caller: Caller
    ranks: Ranks
    signals: Signals
    stack: ExitStack  # it closes everything that the launch opens
    launched_at: float

    def run(self) -> LaunchResult:
        stored_run = self._lock_stored_run()
        start = settle_start(self.request, self.caller, self.ranks, stored_run)
        if stored_run and start.mode is Mode.FINISHED:
            return self._leave_finished(stored_run)
        if stored_run and start.mode is Mode.REPLACING and self.ranks.is_main:
            forget_records(stored_run)

        seed = derive_seed(start.settings.seed, "rank", self.ranks.rank)
        self.stack.enter_context(global_randomness(seed))
        callbacks = build_callbacks(start.settings.callbacks, self.caller.callbacks)
        plan = self._make_plan(start, callbacks)
        changes = self._compare_with_checkpoint(start, plan, stored_run)
        envs = self._build_envs(plan)
        learner = self._build_learner(start, plan, envs, callbacks)
        start = replace(start, warm_start=None)  # or that whole checkpoint would stay in memory
        collector = build_collector(plan, learner.algorithm, envs, seed)

        folder = stored_run or self._lock_new_folder(plan)
        announce(plan, learner.algorithm, folder, callbacks, start.explicit_keys, start.weights_origin)
        self._warn_of_settings(plan, learner)
        run = Run(learner.algorithm, envs, folder.path, plan.settings.total_steps)
        hooks = Hooks(callbacks, self.caller.observers, run)
        snapshots = Snapshots(plan, learner, collector, hooks, Checkpoints(folder.checkpoints))
        hooks.call("on_start", start.steps)
        hooks.raise_failure()
        may_lose_replay = not self.request.settings.checkpoint.replay
        progress = snapshots.restore(changes, may_lose_replay) if changes else Progress()
        runner = Runner(plan, learner, collector, hooks, snapshots, self.signals, progress, self.launched_at)
        return self._train(start, runner, folder)

    def _lock_stored_run(self) -> RunFolder | None:
        """Lock the requested folder and return it, if it already holds a run."""
        if not self.request.settings.run_dir:
            return None
        folder = RunFolder(self.request.settings.run_dir)
        if self.ranks.gather(folder.holds_run())[0]:
            return self._lock(folder)
        if any(folder.path.glob("*/summary.json")):
            raise InputError(f"{folder.path} holds other runs. Add -m to continue a sweep, or choose another run_dir.")
        return None

    def _lock_new_folder(self, plan: Plan) -> RunFolder:
        if run_dir := self.request.settings.run_dir:
            return self._lock(RunFolder(run_dir), must_be_empty=True)
        path = create_unique_folder(f"{plan.algo.name}_{plan.settings.env.name}") if self.ranks.is_main else None
        return self._lock(RunFolder(self.ranks.gather(path)[0]), must_be_empty=True)

    def _lock(self, folder: RunFolder, must_be_empty: bool = False) -> RunFolder:
        """Lock the folder, start its log, and return it."""
        if not self.ranks.is_main:
            return folder
        # A sweep's job may have to wait while the same job of a killed sweep finishes saving.
        self.stack.enter_context(folder.locked(patience=20 if self.caller.kind == "sweep" else 0.5))
        if must_be_empty and folder.holds_run():
            raise InputError(f"another process has just trained in {folder.path}. Run this again to continue it.")
        handler = logging.FileHandler(folder.log_file, encoding="utf-8", errors="backslashreplace")
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        handler.handleError = lambda record: None  # type: ignore[method-assign]  # a full disk is reported once
        self.stack.enter_context(logging_to(handler))
        return folder

    def _leave_finished(self, folder: RunFolder) -> LaunchResult:
        """Return the stored summary. Trackers that the request names still get the run's logs."""
        if "log.trackers" in self.request.explicit_keys and self.ranks.is_main:
            trackers = self.request.settings.log.trackers
            check_installed(trackers)
            self.stack.enter_context(tracking(trackers, folder, in_sweep=self.caller.kind == "sweep"))
        return LaunchResult(folder.read_summary() | {"run_dir": str(folder.path)}, 0)

    def _make_plan(self, start: Start, callbacks: dict[str, Callback]) -> Plan:
        env_callers = [name for name, callback in callbacks.items() if callback.calls_envs]
        beside_envs = [*callbacks.values(), *self.caller.observers]
        plan = make_plan(
            start.settings,
            self.ranks,
            self.caller.cores,
            start.spaces,
            env_callers,
            start.device,
            beside_envs,
            teacher_script(start.settings),
            None if start.mode is Mode.RESUMED else start.explicit_keys,
            opponent_scripts(start.settings),
        )
        self.stack.callback(plan.source.close)
        if plan.spaces.images or plan.source.backend == "batched":
            keep_freed_memory()
        return plan

    def _compare_with_checkpoint(self, start: Start, plan: Plan, folder: RunFolder | None) -> ChangedSettings | None:
        """Return how a resume changes the checkpoint's settings, or None if the run is not resumed."""
        if folder is None or start.mode is not Mode.RESUMED:
            return None
        changes = ChangedSettings(start.saved_config or plan.settings.model_dump(), plan, folder, self.ranks.rank)
        changes.compare_envs()
        return changes

    def _build_envs(self, plan: Plan) -> VectorEnv:
        if plan.algo.is_offline:
            plan.source.close()  # it may hold the copy that described the env
            return NoEnvs(plan.spaces)
        try:
            return self.stack.enter_context(closing(plan.source.build(plan.num_envs)))
        except InputError as error:
            # One copy has been built already, to describe the env, so the likely trouble is with having several.
            remedy = (
                "If each copy needs a port or a folder of its own, give the constructor an argument env_index, "
                "which numbers the copies. If there can be only one copy, add env.num_envs=1 eval.episodes=0."
            )
            raise InputError(f"{error}\n{remedy}" if plan.num_envs > 1 else error) from error

    def _build_learner(self, start: Start, plan: Plan, envs: VectorEnv, callbacks: dict[str, Callback]) -> Learner:
        if plan.device.type == "cuda":
            torch.cuda.set_device(plan.device)
            self.stack.enter_context(exact_kernels(in_tf32=plan.settings.precision == "tf32"))
        algorithm = build_algorithm(
            plan.settings, plan.spaces, plan.device, self.ranks, placement=start.placement, envs=envs
        )
        learner = Learner(algorithm, has_callbacks=bool(callbacks))
        weights = sum(optimizer.weights.numel() for optimizer in algorithm.optimizers)
        work = weights * (plan.algo.batch_size or plan.algo.horizon * plan.num_envs)
        torch.set_num_threads(plan.threads if work > WORK_FOR_THREADS else 1)
        self.stack.enter_context(sharing_cores(torch.get_num_threads() if envs.uses_other_cores else plan.threads))
        if start.warm_start:
            take_weights(start.warm_start, learner, plan.settings)
        return learner

    def _warn_of_settings(self, plan: Plan, learner: Learner) -> None:
        warn_of_settings(plan, self.request.explicit_keys, in_sweep=self.caller.kind == "sweep")
        warn_of_env_settings(plan, self.request.explicit_keys)
        if plan.settings.precision == "bfloat16" and not layers_for_bfloat16(learner.algorithm):
            log.warning("precision=bfloat16 has no effect, because no layer is %s units wide.", MIN_BFLOAT16_WIDTH)
        if plan.settings.has_own_algorithm:
            warn_of_own_algorithm(learner.algorithm)

    def _train(self, start: Start, runner: Runner, folder: RunFolder) -> LaunchResult:
        """Run the loop, and record in the folder's summary how it has ended."""
        settings = runner.plan.settings
        remedies = Remedies(folder, settings, self.ranks, has_python_callbacks=bool(self.caller.callbacks))
        try:
            if self.ranks.is_main:
                self._start_recording(start, runner, folder)
            if start.mode is not Mode.RESUMED:
                runner.collector.envs.set_progress(0, settings.total_steps)
                runner.collector.restart()
            exit_code = runner.run()
            if runner.monitor is None:
                return LaunchResult({}, exit_code)
            runner.monitor.conclude(runner.progress, remedies, has_finished=exit_code == 0)
            return LaunchResult(folder.read_summary() | {"run_dir": str(folder.path)}, exit_code)
        except BaseException as error:
            self._record_failure(runner, folder, error)
            if message := explain_to_user(error, folder, runner.learner.algorithm):
                raise RunError(message + remedies.after_failure(error)) from error
            raise

    def _start_recording(self, start: Start, runner: Runner, folder: RunFolder) -> None:
        """Store the settings, and give the runner its monitor."""
        plan = runner.plan
        summary = folder.read_summary()
        if runner.progress.changes:  # this comes first, so that the original command is recognised after any kill
            folder.write_summary(summary | {"status": "stopped", "changes": runner.progress.changes})
        write_settings(folder, plan.settings)
        # These records stay as they were when the run began, or when a sweep prepared the folder.
        origin = {ENV_SET: record_of(self.request.env_set, os.environ), "wrapper_stack": self.request.stack}
        if start.mode is Mode.RESUMED or self.caller.kind == "sweep" or self.request.allows_changes:
            origin |= {name: summary[name] for name in origin if name in summary}
        facts = origin | {
            "typed_keys": sorted(start.explicit_keys),
            "python_callbacks": [name for name in runner.hooks.callbacks if name not in plan.settings.callbacks],
            "changed_variables": runner.snapshots.variables.changes,
            "code": code_identity(plan, runner.snapshots.conditions.code),
        }
        runner.monitor = Monitor(
            plan, runner.learner.algorithm, runner.collector.envs, folder, runner.progress, facts, self.stack
        )
        self.stack.enter_context(tracking(plan.settings.log.trackers, folder, in_sweep=self.caller.kind == "sweep"))

    def _record_failure(self, runner: Runner, folder: RunFolder, error: BaseException) -> None:
        """Write the error into the summary. No checkpoint is saved, since the state may be half updated."""
        message = describe_failure(error, folder)
        log.debug("The run ended at step %s: %s", runner.progress.steps, message, exc_info=error)
        if self.ranks.is_main:
            status = "stopped" if isinstance(error, KeyboardInterrupt) else "failed"
            summary = runner.monitor.summary(status, runner.progress, message) if runner.monitor else {"status": status}
            with suppress(OSError):
                folder.write_summary(summary | {"error": message, "changes": runner.progress.changes})
