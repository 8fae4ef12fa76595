"""What a grid and a search share: composing their jobs, and a folder and an executor for them."""

import itertools
import re
import shlex
from functools import lru_cache
from pathlib import Path
from typing import Protocol

from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from rltrain.config.loader import request_from
from rltrain.config.overrides import parse
from rltrain.config.request import Request
from rltrain.config.trust import actions_to_train
from rltrain.engine.devices import choose_device
from rltrain.engine.ranks import Ranks
from rltrain.errors import InputError
from rltrain.runs.checkpoints import find_start
from rltrain.runs.folder import create_unique_folder
from rltrain.sweeps.admission import admit_sweep
from rltrain.sweeps.jobs import Folders, Job
from rltrain.sweeps.launcher import HydraLauncher
from rltrain.sweeps.pool import Pool
from rltrain.sweeps.submitter import QUEUES, Submitter
from rltrain.system.approvals import approve
from rltrain.system.imports import import_object
from rltrain.system.terminal import say
from rltrain.trackers.tracker import check_installed
from rltrain.training.env_setup import env_factory
from rltrain.training.plan import check_fit, make_plan

MAX_JOBS = 10_000
MAX_REMEMBERED = 64  # composed configs


class Executor(Protocol):
    def run(self, jobs: list[Job]) -> int: ...


class Sweep:
    """Nothing is created until `open`."""

    def __init__(
        self,
        context: HydraContext,
        task: TaskFunction,
        config: DictConfig,
        arguments: list[str],
        batch_size: int | None,
    ) -> None:
        self.context = context
        self.task = task
        self.config = config
        self.batch_size = batch_size
        first_job = request_from(config, config.hydra)
        self.settings = first_job.settings
        self.typed = first_job.typed
        self.arguments = arguments
        # As in Hydra, the last word on a key counts.
        overrides = {each.key_or_group: each for each in parse(arguments, context.config_loader)}
        self.swept: dict[str, Override] = {key: each for key, each in overrides.items() if each.is_sweep_override()}
        self.fixed = [each.input_line or "" for key, each in overrides.items() if key not in (*self.swept, "run_dir")]
        self.composed = lru_cache(MAX_REMEMBERED)(
            lambda lines: context.config_loader.load_sweep_config(config, [*lines])
        )
        self.is_local = config.hydra.launcher._target_.endswith(".BasicLauncher")
        if {"run_dir", "jobs"} & set(self.swept):
            raise InputError("run_dir and jobs are for the whole sweep: give each one value.")
        if Ranks.from_environment().count > 1:
            raise InputError("a sweep cannot run under torchrun. Use jobs=N, which shares out the GPUs.")
        admit_sweep(self.settings.run_dir)

    def compose(self, overrides: list[str]) -> Request:
        """Hydra takes a tenth of a second, so jobs that differ only in their seed share its work."""
        seeds = [each for each in overrides if re.fullmatch(r"seed=\d+", each)]
        others = tuple("seed=0" if each in seeds else each for each in overrides)
        cfg = self.composed(others)
        if seeds:
            cfg.seed = int(seeds[-1].removeprefix("seed="))
        return request_from(cfg, cfg.hydra)

    def try_out(self, request: Request) -> None:
        """Refuse what can be foreseen from here. Only its job builds a user's env, where a crash harms no other."""
        settings = request.settings
        factory = env_factory(request.settings)
        check_installed(settings.log.trackers)
        approve(actions_to_train(settings))  # what was typed is the user's own, whoever began this folder
        for options in settings.callbacks.values():
            import_object(options["_target_"])
        if settings.init_from:
            find_start(settings.init_from)
        if settings.env.family and self.is_local:
            make_plan(settings.changed({"compile": False, "eval.video": False}), Ranks()).source.close()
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
        self.config.hydra.sweep.dir = str(self.root.resolve())
        launcher = Plugins.instance().instantiate_launcher(self.context, self.task, self.config)
        if queue := QUEUES.get(self.config.hydra.launcher._target_):
            return folders, Submitter(launcher, queue, self.root, self.batch_size)
        return folders, HydraLauncher(launcher, self.root, self.batch_size)

    def say_how_to_continue(self) -> None:
        again = "the same command" + ("" if self.settings.run_dir else f", with {shlex.quote(f'run_dir={self.root}')}")
        say(f"To continue, run {again}.")


def values_of(override: Override) -> list[str]:
    return list(dict.fromkeys(itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1)))
