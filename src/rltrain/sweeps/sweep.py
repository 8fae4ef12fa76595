"""A multirun: a grid, or a search, run here or through a launcher."""

import itertools
import logging
import math
import shlex
from pathlib import Path
from typing import Protocol

from hydra.core.override_parser.types import Override
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from rltrain.config.loader import request_from
from rltrain.config.overrides import parse
from rltrain.config.request import Request
from rltrain.engine.devices import choose_device
from rltrain.engine.ranks import Ranks
from rltrain.errors import InputError
from rltrain.runs.folder import RunFolder, create_unique_folder
from rltrain.sweeps.board import show_ranking
from rltrain.sweeps.jobs import Folders, Job, describe
from rltrain.sweeps.launcher import HydraLauncher
from rltrain.sweeps.pool import Pool
from rltrain.system.exit_codes import PAUSED
from rltrain.system.imports import import_object
from rltrain.system.terminal import say
from rltrain.training.plan import check_fit, env_factory, make_plan

log = logging.getLogger("rltrain")

MAX_JOBS = 10_000


class Executor(Protocol):
    def run(self, jobs: list[Job]) -> int: ...


class Sweep:
    """What a grid and a search share. Nothing is created until `open`."""

    def __init__(
        self,
        context: HydraContext,
        task: TaskFunction,
        config: DictConfig,
        arguments: list[str],
        batch_size: int | None,
    ) -> None:
        self.context, self.task, self.config, self.batch_size = context, task, config, batch_size
        first_job = request_from(config, config.hydra)
        self.settings, self.typed = first_job.settings, first_job.typed
        self.arguments = arguments
        # As in Hydra, the last word on a key counts.
        overrides = {each.key_or_group: each for each in parse(arguments, context.config_loader)}
        self.swept: dict[str, Override] = {key: each for key, each in overrides.items() if each.is_sweep_override()}
        self.fixed = [each.input_line or "" for key, each in overrides.items() if key not in (*self.swept, "run_dir")]
        self.is_local = config.hydra.launcher._target_.endswith(".BasicLauncher")
        if {"run_dir", "jobs"} & set(self.swept):
            raise InputError("run_dir and jobs are for the whole sweep: give each one value.")
        if Ranks.from_environment().count > 1:
            raise InputError("a sweep cannot run under torchrun. Use jobs=N, which shares out the GPUs.")

    def compose(self, overrides: list[str]) -> Request:
        cfg = self.context.config_loader.load_sweep_config(self.config, overrides)
        return request_from(cfg, cfg.hydra)

    def try_out(self, request: Request) -> None:
        """Refuse what can be foreseen from here. Only its job builds a user's env, where a crash harms no other."""
        settings, factory = request.settings, env_factory(request.settings)
        if settings.init_from:
            RunFolder.existing(settings.init_from)
        if settings.env.family and self.is_local:
            make_plan(settings.changed({"compile": False, "eval.video": False}), Ranks())
        elif settings.env.family:
            check_fit(settings, factory.spaces())
        elif self.is_local:
            choose_device(settings.device)
            if ":" in factory.id and not factory.spec():
                import_object(factory.id)

    def open(self, most_jobs: int) -> tuple[Folders, Executor]:
        run_dir = self.settings.run_dir
        self.root = Path(run_dir).expanduser() if run_dir else create_unique_folder("sweep")
        folders = Folders(self.root)
        try:
            self.root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot create {self.root}: {error.strerror}. Choose another run_dir.") from error
        if self.is_local:
            return folders, Pool(min(self.settings.jobs, self.batch_size or most_jobs), self.settings.max_minutes)
        return folders, HydraLauncher(self.context, self.task, self.config, self.root, self.batch_size)

    def say_how_to_continue(self) -> None:
        again = "the same command" + ("" if self.settings.run_dir else f", with {shlex.quote(f'run_dir={self.root}')}")
        say(f"To continue, run {again}.")


def run_sweep(
    context: HydraContext, task: TaskFunction, config: DictConfig, arguments: list[str], batch_size: int | None
) -> int:
    sweep = Sweep(context, task, config, arguments, batch_size)
    search = sweep.settings.search
    if search.trials or search.space or any(each.is_interval_sweep() for each in sweep.swept.values()):
        from rltrain.sweeps.search import Search

        return Search(sweep).run()
    if unused := sorted(key for key in ("search.seeds", "search.prune") if key in sweep.typed):
        log.warning("%s has no effect on a grid. Sweep seed=0,1,2, or set search.trials.", unused[0])
    return _run_grid(sweep)


def values_of(override: Override) -> list[str]:
    return list(dict.fromkeys(itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1)))


def _run_grid(sweep: Sweep) -> int:
    axes = {key: values_of(override) for key, override in sweep.swept.items()}
    if math.prod(map(len, axes.values())) > MAX_JOBS:
        raise InputError(f"this grid has more than {MAX_JOBS:,} jobs, the limit. Search it instead: search.trials=50.")
    planned, seen, tried = [], set(), set()
    for values in itertools.product(*axes.values()):
        overrides = sweep.fixed + [f"{sweep.swept[key].get_key_element()}={value}" for key, value in zip(axes, values)]
        varied = {key: value.strip("'\"") for key, value in zip(axes, values)}
        try:
            request = sweep.compose(overrides)
            if (setting := request.settings.model_dump_json(exclude={"seed"})) not in tried:
                tried.add(setting)
                sweep.try_out(request)
        except InputError as error:
            raise InputError(f"{describe(varied)}: {error}" if varied else str(error)) from None
        if (setting, request.settings.seed) not in seen:  # 1e-3 and 0.001 are one job
            seen.add((setting, request.settings.seed))
            planned.append((overrides, request, varied))

    folders, executor = sweep.open(len(planned))
    jobs = [Job(*parts, folders.claim(*parts[1:])) for parts in planned]
    for job in jobs:
        job.prepare_folder()
    finished = sum(job.is_finished() for job in jobs)
    resumed = sum(not job.is_finished() and job.has_begun() for job in jobs)
    new = len(jobs) - finished - resumed
    say(f"{len(jobs)} jobs in {sweep.root}: {finished} skipped, {resumed} resumed, {new} started")

    exit_code = executor.run(jobs)
    show_ranking(jobs)
    unfinished = [job for job in jobs if not job.is_finished()]
    if not unfinished:
        say(f"\nNext: rltrain report {RunFolder(sweep.root).quoted}")
        return 0
    failed = [job.name for job in unfinished if job.folder.status() == "failed"]
    say(
        f"\n{len(unfinished)} of {len(jobs)} jobs did not finish"
        + (f"; failed: {', '.join(failed)}." if failed else ".")
    )
    sweep.say_how_to_continue()
    return exit_code or (1 if failed else PAUSED)
