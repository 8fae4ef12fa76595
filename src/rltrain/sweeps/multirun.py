"""Runs a multirun as a grid or as a search."""

import logging

from hydra.types import TaskFunction
from omegaconf import DictConfig

from rltrain.config.composer.loader import Loader
from rltrain.sweeps.grid import run_grid
from rltrain.sweeps.search.search import Search
from rltrain.sweeps.sweep import Sweep

log = logging.getLogger("rltrain")


def run_sweep(loader: Loader, task: TaskFunction, config: DictConfig) -> int:
    """Run a sweep and return its exit code. `config` is the first job's, and a launcher calls `task` for each job."""
    sweep = Sweep(loader, task, config)
    search = sweep.settings.search
    if search.trials or search.space or any(override.is_interval_sweep() for override in sweep.swept.values()):
        return Search(sweep).run()
    if unused := sorted(key for key in ("search.seeds", "search.prune") if key in sweep.explicit_keys):
        log.warning("%s has no effect on a grid. Sweep seed=0,1,2, or set search.trials.", unused[0])
    return run_grid(sweep)
