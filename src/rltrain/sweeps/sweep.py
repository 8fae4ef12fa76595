"""Composes and checks the jobs of a grid or a search, and gives them a folder and an executor."""

import itertools
import os
import re
import shlex
from functools import lru_cache
from typing import Any

from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.core.utils import env_override
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from rltrain.checkpoint.store import find_start
from rltrain.config.composer import hydra_job
from rltrain.config.composer.hydra_internals import Callbacks
from rltrain.config.composer.hydra_keys import is_local
from rltrain.config.composer.job_request import request_from
from rltrain.config.composer.loader import Loader
from rltrain.config.omega import escaped, from_omega
from rltrain.config.overrides import parse
from rltrain.config.trust import actions_to_train
from rltrain.envs.building.description import probe_spaces
from rltrain.errors import InputError
from rltrain.resume.variables import name_changed_variables
from rltrain.runs.folder import RunFolder
from rltrain.runtime.devices import choose_device
from rltrain.runtime.ranks import Ranks
from rltrain.setup.env_setup import env_factory
from rltrain.setup.plan import check_fit, make_plan
from rltrain.sweeps.admission import admit_sweep
from rltrain.sweeps.executors.launcher import QUEUES, HydraLauncher, Submitter
from rltrain.sweeps.executors.pool import Pool
from rltrain.sweeps.folders import Folders, Place
from rltrain.sweeps.jobs import Job
from rltrain.system.imports import import_object
from rltrain.system.terminal import say
from rltrain.trackers.tracker import check_installed
from rltrain.trust.approvals import approve

MAX_JOBS = 10_000
MAX_CACHED_CONFIGS = 64
Executor = Pool | HydraLauncher


class Sweep:
    """The command of a sweep. Nothing is created on disk until `open` is called."""

    def __init__(self, loader: Loader, task: TaskFunction, config: DictConfig) -> None:
        self.loader = loader
        self.task = task
        self.config = config
        first_job = request_from(config, config.hydra)
        self.settings = first_job.settings
        self.explicit_keys = first_job.explicit_keys
        parsed = parse(from_omega(config.hydra.overrides.task), loader)
        overrides = {override.key_or_group: override for override in parsed}  # as in Hydra, the last one counts
        self.swept = {key: override for key, override in overrides.items() if override.is_sweep_override()}
        self.fixed = [override.input_line or "" for key, override in overrides.items() if key not in self.swept]
        self.load = lru_cache(MAX_CACHED_CONFIGS)(self._load)
        self.has_named_variables = False
        self.is_local = is_local(config.hydra)
        if {"run_dir", "jobs"} & set(self.swept):
            raise InputError("run_dir and jobs are for the whole sweep: give each one value.")
        if Ranks.from_environment().count > 1:
            raise InputError("a sweep cannot run under torchrun. Use jobs=N, which shares out the GPUs.")
        admit_sweep(self.settings.run_dir)  # before a search opens its study

    def _load(self, overrides: tuple[str, ...]) -> DictConfig:
        cfg = self.loader.load_sweep_config(self.config, [*overrides])
        first = _sweep_settings(self.config)
        if differing := [key for key, value in _sweep_settings(cfg).items() if value != first[key]]:
            raise InputError(f"{differing[0]} is for the whole sweep, but its jobs differ in it. Run them separately.")
        return cfg

    def compose(self, overrides: list[str], number: int = 0) -> Job:
        """Compose a job. Hydra takes a tenth of a second, so jobs that differ only in their seed share its work."""
        seeds = [line for line in overrides if re.fullmatch(r"seed=\d+", line)]
        cfg = self.load(tuple("seed=0" if line in seeds else line for line in overrides))
        if seeds:
            cfg.seed = int(seeds[-1].removeprefix("seed="))
        hydra_job.number_job(cfg, number, overrides)
        subdir = from_omega(cfg.hydra.sweep)["subdir"]
        is_positional = bool(re.search(r"job\.(num|id)\}|\$\{now:", str(subdir)))
        may_be_run = hydra_job.folder_key(cfg.hydra) != "hydra.sweep.dir"
        place = Place(*hydra_job.folders_of(cfg), is_positional, may_be_run)
        variables = hydra_job.variables_of(cfg.hydra)
        return Job([*overrides, hydra_job.launch_override(cfg.hydra)], request_from(cfg, cfg.hydra), place, variables)

    def check(self, job: Job) -> None:
        """Refuse a job that cannot work. A user's env is not built here, where its crash would end the sweep."""
        settings = job.request.settings
        with env_override(job.variables):
            factory = env_factory(settings)
            check_installed(settings.log.trackers)
            approve(actions_to_train(settings))  # the command is the user's own, whoever began this folder
            for options in settings.callbacks.values():
                import_object(options["_target_"])
            if settings.init_from:
                find_start(settings.init_from)
            if settings.env.family and self.is_local:
                make_plan(settings.changed({"compile": False, "eval.video": False}), Ranks()).source.close()
            elif settings.env.family:
                check_fit(settings, probe_spaces(factory))
            elif self.is_local:
                choose_device(settings.device)
                factory.constructor()

    def open(self, places: list[Place], most_jobs: int) -> Executor:
        for base in {place.base for place in places} - {self.settings.run_dir}:
            admit_sweep(base)
        self.folders = Folders(places)
        self.root = self.folders.root
        hydra = self.config.hydra
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            if "mode" in hydra.sweep:
                self.root.chmod(int(str(hydra.sweep.mode), 8))
        except OSError as error:
            raise InputError(f"cannot create {self.root}: {error.strerror}. Choose another run_dir.") from error
        batch_size = hydra.sweeper.max_batch_size
        if self.is_local:
            return Pool(min(self.settings.jobs, batch_size or most_jobs), self.settings.max_minutes)
        hydra.sweep.dir = escaped(str(self.root.resolve()))
        with hydra_job.as_job(hydra):
            context = HydraContext(self.loader, Callbacks())
            launcher = Plugins.instance().instantiate_launcher(context, self.task, self.config)
        if queue := QUEUES.get(hydra.launcher._target_):
            return Submitter(launcher, self.root, batch_size, queue)
        return HydraLauncher(launcher, self.root, batch_size)

    def assign_folder(self, job: Job, folder: RunFolder) -> None:
        job.folder = folder
        job.name = os.path.relpath(folder.path, self.root)
        if not self.has_named_variables:
            with env_override(job.variables):
                self.has_named_variables = name_changed_variables(job.request.settings, folder)

    def say_how_to_continue(self) -> None:
        folder = hydra_job.folder_to_repeat(self.config) if self.settings.run_dir else f"run_dir={self.root}"
        if folder and self.settings.run_dir and len(self.folders.sharers) == 1:  # all jobs have this one
            folder = f"{hydra_job.folder_key(self.config.hydra)}={self.root}"
        say(f"To continue, run the same command{f', with {shlex.quote(folder)}' if folder else ''}.")


def _sweep_settings(cfg: DictConfig) -> dict[str, Any]:
    """Return the settings that all jobs of a sweep must share."""
    shared = from_omega(OmegaConf.masked_copy(cfg, [key for key in ("jobs", "max_minutes", "search") if key in cfg]))
    hydra = {f"hydra.{key}": from_omega(cfg.hydra[key]) for key in ("launcher", "sweeper")}
    return dict.fromkeys(("jobs", "max_minutes", "search")) | shared | hydra


def values_of(override: Override) -> list[str]:
    return list(dict.fromkeys(itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1)))
