"""One launch of a run, new or continued: from a request to a closed folder."""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from rltrain.algorithms.base import Algorithm
from rltrain.callbacks.base import Callback
from rltrain.callbacks.building import build_callbacks, mentions
from rltrain.callbacks.hooks import Hooks
from rltrain.checkpoint.store import Checkpoints, find_start
from rltrain.collection.collector import Collector
from rltrain.collection.offline_collector import NoEnvs, OfflineCollector
from rltrain.config.request import Request
from rltrain.config.settings import RunSettings
from rltrain.config.stored import write_settings
from rltrain.data.replay.storage import Placement, saved_placement
from rltrain.diagnostics.env_warnings import warn_of_env_settings
from rltrain.diagnostics.setting_warnings import warn_of_own_algorithm, warn_of_settings
from rltrain.envs.given import PREFIX
from rltrain.envs.vector import VectorEnv
from rltrain.errors import DivergedError, InputError, RunError
from rltrain.learner.build import build_algorithm
from rltrain.learner.learner import Learner
from rltrain.monitoring.display import announce, final_result
from rltrain.monitoring.monitor import Monitor
from rltrain.progress import Progress
from rltrain.resume.admission import admit
from rltrain.resume.changed_settings import ChangedSettings
from rltrain.resume.code_checksums import code_identity
from rltrain.resume.continuation import replaces_failed_start, settings_to_continue
from rltrain.resume.job_variables import ENV_SET, record_of
from rltrain.resume.remedies import lower_rate_command, lower_rates, resume_command
from rltrain.resume.snapshot import Snapshots
from rltrain.resume.warm_start import naming_differences, spaces_to_keep, take_weights, with_network_of
from rltrain.runs.folder import RunFolder, create_unique_folder
from rltrain.runtime.memory import OUT_OF_MEMORY, is_out_of_memory
from rltrain.runtime.ranks import Ranks
from rltrain.runtime.spinning import sharing_cores
from rltrain.seeding import derive_seed
from rltrain.setup.plan import Plan, make_plan
from rltrain.spaces.agents import Spaces
from rltrain.spaces.serialization import spaces_from_json
from rltrain.system.cudnn import exact_convolutions
from rltrain.system.global_random import global_randomness
from rltrain.system.imports import own_code
from rltrain.system.machine import keep_freed_memory
from rltrain.system.output import output_may_close
from rltrain.system.signals import Signals
from rltrain.system.terminal import duration, logging_to, messages_on_screen
from rltrain.system.tracebacks import describe_error, last_own_line
from rltrain.trackers.tracker import check_installed, forget_records, tracking
from rltrain.training.runner import RowCallback, Runner

log = logging.getLogger("rltrain")

# Below this many weights times samples in a batch, a second thread costs torch more than it saves.
WORK_FOR_THREADS = 2e7


@dataclass(frozen=True)
class Outcome:
    summary: dict[str, Any]
    exit_code: int


def launch(
    request: Request,
    callback: RowCallback | None = None,
    cores: int | None = None,
    given: Sequence[Callback] | None = None,
) -> Outcome:
    """`cores` is this run's share of the machine in a sweep. `given` are Python's callbacks, and None for a command."""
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
        try:
            return _Launch(request, ranks, signals, stack, cores, given).run(callback)
        except (MemoryError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise InputError(OUT_OF_MEMORY) from error
            raise


@dataclass(frozen=True)
class _Saved:
    """What must be known of a checkpoint before anything is built."""

    steps: int = 0
    spaces: Spaces | None = None  # how it reads its observations
    placement: Placement | None = None  # where it keeps its replay
    callbacks: Sequence[str] = ()  # those that were given to rltrain.train
    config: dict[str, Any] | None = None

    @classmethod
    def of(cls, folder: RunFolder | None) -> "_Saved":
        if (tree := Checkpoints(folder.checkpoints).peek() if folder else None) is None:
            return cls()
        callbacks = tree["ranks"][0].get("callbacks")
        placement = saved_placement(tree["learner"]["replay"])
        given = [name for name in callbacks["states"] if name not in tree["config"]["callbacks"]] if callbacks else []
        return cls(tree["steps"], spaces_from_json(tree["spaces"]), placement, given, tree["config"])


def _is_from(algorithm: Algorithm, error: BaseException) -> bool:
    """Whether it is an unforeseen error that passed through a user's own algorithm."""
    is_unforeseen = isinstance(error, Exception) and not isinstance(error, InputError | RunError)
    return is_unforeseen and bool(last_own_line(error, own_code(type(algorithm))))


class _Launch:
    def __init__(
        self,
        request: Request,
        ranks: Ranks,
        signals: Signals,
        stack: ExitStack,
        cores: int | None,
        given: Sequence[Callback] | None,
    ) -> None:
        self.request = request
        self.ranks = ranks
        self.signals = signals
        self.stack = stack
        self.cores = cores
        self.given = given
        self.started = time.monotonic()
        self.monitor: Monitor | None = None
        self.progress = Progress()

    def run(self, callback: RowCallback | None) -> Outcome:
        settings = self.request.settings
        ranks = self.ranks
        if settings.search.space and self.cores is None:
            raise InputError("a search runs many jobs: add -m.")
        folder = RunFolder(settings.run_dir) if settings.run_dir else None
        typed = sorted(self.request.typed)
        continues = ranks.gather(folder is not None and folder.holds_run())[0]
        if folder and continues:
            self._hold(folder)
            summary = ranks.gather(folder.read_summary())[0]
            # A sweep's job has its settings in its folder before it starts.
            if self.cores is None and replaces_failed_start(folder, summary, self.request):
                log.info("The run in %s failed with nothing saved, so this one takes its place.", folder.path)
                if ranks.is_main:
                    forget_records(folder)
            elif continued := settings_to_continue(folder, summary, self.request, ranks, self.given is not None):
                settings = continued
                typed = sorted({*typed, *summary.get("typed_keys", [])})
            else:
                self._track_finished(folder)
                return Outcome(summary | {"run_dir": str(folder.path)}, 0)
        elif folder and any(folder.path.glob("*/summary.json")):
            raise InputError(f"{folder.path} holds other runs. Add -m to continue a sweep, or choose another run_dir.")

        seed = derive_seed(settings.seed, "rank", ranks.rank)
        self.stack.enter_context(global_randomness(seed))
        saved = _Saved.of(folder)
        callbacks = self._build_callbacks(settings, saved)
        resumes = folder is not None and bool(Checkpoints(folder.checkpoints).steps())
        start = None
        origin = ""
        if settings.init_from and not resumes:
            checkpoints, at = find_start(settings.init_from)
            start = ranks.gather(checkpoints.read(at))[0]  # ranks could find different ones, if that run is saving
            settings = with_network_of(start, settings, self.request)
            saved = replace(saved, spaces=spaces_to_keep(start))
            origin = f"from {checkpoints.folder.parent}, at step {start['steps']:,}"
        takes_calls = mentions(callbacks.values(), "envs")
        beside_envs = [*callbacks.values(), callback] if callbacks or self.given is not None else None
        # An env that nobody chose is the likely cause of whatever does not fit.
        with naming_differences(None if "env.id" in typed else start, settings):
            plan = make_plan(settings, ranks, self.cores, saved.spaces, takes_calls, beside_envs)
        self.stack.callback(plan.source.close)
        if plan.spaces.images or plan.source.backend == "batched":
            keep_freed_memory()
        changed = None
        if folder and resumes:
            changed = ChangedSettings(saved.config or plan.settings.model_dump(), plan, folder, ranks.rank)
            changed.compare_envs()
        envs = self._build_envs(plan)
        learner = self._build_learner(plan, envs, saved.placement, callbacks)
        if start:
            with naming_differences(start, settings):
                take_weights(start, learner, plan.settings)
            del start  # or a whole checkpoint stays in memory for as long as the run
        collector_class = OfflineCollector if plan.algo.is_offline else Collector
        collector = collector_class(learner.algorithm, envs, seed, learner.context.compiler)

        if folder is None:
            path = create_unique_folder(f"{plan.algo.name}_{plan.settings.env.name}") if ranks.is_main else None
            folder = RunFolder(ranks.gather(path)[0])
        if not continues:
            self._hold(folder, must_be_empty=True)
        announce(plan, learner.algorithm, folder, ranks, callbacks, typed, origin)
        warn_of_settings(plan, self.request.typed, in_sweep=self.cores is not None)
        warn_of_env_settings(plan, self.request.typed)
        if settings.has_own_algorithm:
            warn_of_own_algorithm(learner.algorithm)
        hooks = Hooks(callbacks, learner.algorithm, envs, folder.path, settings.total_steps)
        snapshots = Snapshots(plan, learner, collector, hooks, Checkpoints(folder.checkpoints), ranks)
        hooks.call("on_start", saved.steps)
        hooks.raise_failure()
        if changed:
            self.progress = snapshots.restore(changed, may_lose_replay=not self.request.settings.checkpoint.replay)
        try:
            if ranks.is_main:
                if self.progress.changes:  # first, so that the original command is known again after any kill
                    folder.write_summary(
                        folder.read_summary() | {"status": "stopped", "changes": self.progress.changes}
                    )
                write_settings(folder, plan.settings)
                self.monitor = Monitor(plan, learner.algorithm, folder, self.progress, typed, self.stack)
                self.monitor.facts["python_callbacks"] = [name for name in callbacks if name not in settings.callbacks]
                self.monitor.facts["changes"] = self.progress.changes
                self.monitor.facts[ENV_SET] = self._record_of_env_set(folder, resumes)
                self.monitor.facts["changed_variables"] = snapshots.variables.changes
                self.monitor.facts["code"] = code_identity(plan, snapshots.code)
                self.stack.enter_context(tracking(settings.log.trackers, folder, in_sweep=self.cores is not None))
            if not resumes:
                envs.set_progress(0, settings.total_steps)
                collector.restart()
            parts = hooks, snapshots, self.monitor, self.signals, ranks, self.progress
            exit_code = Runner(plan, learner, collector, *parts, callback, self.started).run()
            return self._close(folder, plan, exit_code)
        except BaseException as error:
            message = self._record_failure(folder, error)
            if settings.has_own_algorithm and _is_from(learner.algorithm, error) and not is_out_of_memory(error):
                message = f"{plan.algo.kind} raised{describe_error(error)}"
                message += "\nGradients are off outside a loss: use torch.enable_grad()." * ("require grad" in message)
            elif not isinstance(error, RunError | OSError):
                raise
            raise RunError(message + self._remedy(folder, plan, error)) from error

    def _record_of_env_set(self, folder: RunFolder, resumes: bool) -> dict[str, Any]:
        """It stays as it was when the run began, or when a sweep prepared the folder."""
        summary = folder.read_summary()
        is_recorded = ENV_SET in summary and (resumes or self.cores is not None or self.request.allows_changes)
        return summary[ENV_SET] if is_recorded else record_of(self.request.env_set, os.environ)

    def _build_callbacks(self, settings: RunSettings, saved: _Saved) -> dict[str, Callback]:
        if self.given is None and (missing := [name for name in saved.callbacks if name not in settings.callbacks]):
            raise InputError(
                f"this run's callback {missing[0]} was given to rltrain.train, so only Python can continue it. "
                "Call rltrain.train again with that callback and this run_dir."
            )
        return build_callbacks(settings.callbacks, self.given or ())

    def _track_finished(self, folder: RunFolder) -> None:
        if "log.trackers" in self.request.typed and self.ranks.is_main:
            check_installed(trackers := self.request.settings.log.trackers)
            self.stack.enter_context(tracking(trackers, folder, in_sweep=self.cores is not None))

    def _needs_python(self, settings: RunSettings) -> bool:
        """Whether it has parts that no command could build."""
        return bool(self.given) or settings.env.id.startswith(PREFIX) or "__main__:" in settings.model_dump_json()

    def _how_to_continue(self, folder: RunFolder, plan: Plan) -> str:
        if self._needs_python(plan.settings):
            return f"the same rltrain.train, with {f'run_dir={folder.path}'!r}"
        return resume_command(folder, self.ranks)

    def _remedy(self, folder: RunFolder, plan: Plan, error: BaseException) -> str:
        saved = Checkpoints(folder.checkpoints).steps()
        intact = f"\nThe checkpoint at step {saved[-1]:,} is intact." if saved else ""
        if not isinstance(error, DivergedError):
            return intact and f"{intact} Once the cause is mended: {self._how_to_continue(folder, plan)}"
        if self._needs_python(plan.settings):
            go_on = " To go on from it, give a smaller algo.lr and allow_changes=True."
            again = ", give a smaller algo.lr and another run_dir."
        else:
            go_on = f" To go on from it more slowly: {resume_command(folder, self.ranks, lower_rates(plan.settings))}"
            again = f": {lower_rate_command(folder, plan.settings, self.ranks)}"
        return f"{intact and intact + go_on}\nTo start again at a lower rate{again}"

    def _hold(self, folder: RunFolder, must_be_empty: bool = False) -> None:
        """Lock the folder, and start its log."""
        if not self.ranks.is_main:
            return
        # A sweep's job may have to wait for its orphaned twin to finish saving.
        self.stack.enter_context(folder.locked(patience=20 if self.cores else 0.5))
        if must_be_empty and folder.holds_run():
            raise InputError(f"another process has just trained in {folder.path}. Run this again to continue it.")
        handler = logging.FileHandler(folder.log_file, encoding="utf-8", errors="backslashreplace")
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        handler.handleError = lambda record: None  # type: ignore[method-assign]  # a full disk is reported once
        self.stack.enter_context(logging_to(handler))

    def _build_envs(self, plan: Plan) -> VectorEnv:
        if plan.algo.is_offline:
            plan.source.close()  # it may hold the copy that described the env
            return NoEnvs(plan.spaces)
        try:
            return self.stack.enter_context(closing(plan.source.build(plan.num_envs)))
        except InputError as error:
            # One copy has been built already, to describe the env.
            remedy = (
                "If each copy needs a port or a folder of its own, give the constructor an argument env_index, "
                "which numbers the copies. If there can be only one copy, add env.num_envs=1 eval.episodes=0."
            )
            raise InputError(f"{error}\n{remedy}" if plan.num_envs > 1 else error) from error

    def _build_learner(
        self, plan: Plan, envs: VectorEnv, placement: Placement | None, callbacks: dict[str, Callback]
    ) -> Learner:
        if plan.device.type == "cuda":
            torch.cuda.set_device(plan.device)
            self.stack.enter_context(exact_convolutions())
        algorithm = build_algorithm(plan.settings, plan.spaces, plan.device, self.ranks, placement=placement, envs=envs)
        learner = Learner(algorithm, has_callbacks=bool(callbacks))
        weights = sum(optimizer.weights.numel() for optimizer in learner.algorithm.optimizers)
        work = weights * (plan.algo.batch_size or plan.algo.horizon * plan.num_envs)
        torch.set_num_threads(plan.threads if work > WORK_FOR_THREADS else 1)
        self.stack.enter_context(sharing_cores(torch.get_num_threads()))
        return learner

    def _close(self, folder: RunFolder, plan: Plan, exit_code: int) -> Outcome:
        if self.monitor is None:
            return Outcome({}, exit_code)
        progress = self.progress
        folder.write_summary(self.monitor.summary("stopped" if exit_code else "finished", progress))
        self.monitor.display.close()
        steps = f"{progress.steps:,}"
        if exit_code:
            log.info("Stopped and saved at step %s. Continue with: %s", steps, self._how_to_continue(folder, plan))
        else:
            self.monitor.conclude()
            result = f"{duration(progress.seconds)}{final_result(progress, self.monitor.display.reward_per_step)}"
            is_pythons = self._needs_python(plan.settings)
            then = f"rltrain.load({str(folder.path)!r})" if is_pythons else f"rltrain eval {folder.quoted}"
            log.info("Finished %s steps in %s. Next: %s", steps, result, then)
        return Outcome(folder.read_summary() | {"run_dir": str(folder.path)}, exit_code)

    def _record_failure(self, folder: RunFolder, error: BaseException) -> str:
        """Nothing is saved here, since the state may be half updated. Returns the message."""
        interrupted = isinstance(error, KeyboardInterrupt)
        message = str(error) if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {error}"
        if isinstance(error, OSError) and error.strerror:
            message = (
                f"cannot write {error.filename or folder.path}: {error.strerror}. Free some space or fix the path."
            )
        if is_out_of_memory(error):
            message = OUT_OF_MEMORY
        log.debug("The run ended at step %s: %s", self.progress.steps, message, exc_info=error)
        if self.ranks.is_main:
            status = "stopped" if interrupted else "failed"
            summary = self.monitor.summary(status, self.progress, message) if self.monitor else {"status": status}
            with suppress(OSError):
                folder.write_summary(summary | {"error": message, "changes": self.progress.changes})
        return message
