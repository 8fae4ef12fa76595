"""A search's best settings, as a command and as an experiment file."""

import shlex

from hydra.types import RunMode

from rltrain.config.experiment import as_experiment
from rltrain.config.job_request import request_from
from rltrain.config.loader import PRIMARY, Loader
from rltrain.config.settings import RunSettings
from rltrain.errors import InputError
from rltrain.runs.files import write_atomically
from rltrain.sweeps.sweep import Sweep
from rltrain.system.terminal import say


def announce_winner(sweep: Sweep, overrides: list[str]) -> None:
    winner = [line for line in overrides if _is_part_of_result(line)]
    path = sweep.root / "best.yaml"
    request = sweep.compose(overrides).request
    typed = [key for key in request.typed if _is_part_of_result(f"{key}=")]
    write_atomically(path, as_experiment(request.settings, typed).encode())
    from_file = shlex.quote(f"+experiment={path}")
    if _trains_alone(winner, request.settings):
        say(f"\nBest: rltrain {shlex.join(winner)}\nOr:   rltrain {from_file}")
    else:
        say(f"\nBest: rltrain {from_file}")


def _trains_alone(overrides: list[str], settings: RunSettings) -> bool:
    """Whether these make the winner one new run. A file among them may ask for the sweep again, or for its folder."""
    try:
        cfg = Loader().load_job(PRIMARY, overrides)
        alone = request_from(cfg, cfg.hydra).settings
    except InputError:
        return False
    launch = {"search", "jobs", "max_minutes", "run_dir"}
    is_same = alone.model_dump(exclude=launch) == settings.model_dump(exclude=launch)
    return is_same and not (cfg.hydra.mode == RunMode.MULTIRUN or alone.run_dir or alone.search.space)


def _is_part_of_result(line: str) -> bool:
    return not line.lstrip("+").startswith(("search", "jobs=", "max_minutes=", "run_dir=", "hydra"))
