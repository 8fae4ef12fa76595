"""Prints a search's best settings as a command, and saves them as an experiment file."""

import hashlib
import itertools
import os
import shlex
from pathlib import Path

from hydra.types import RunMode

from rltrain.config.composer.job_request import request_from
from rltrain.config.composer.loader import PRIMARY, Loader
from rltrain.config.experiment import as_experiment
from rltrain.config.settings import RunSettings
from rltrain.errors import InputError
from rltrain.runs.files import write_atomically
from rltrain.runs.migrations.searches import is_unsigned_winner
from rltrain.sweeps.sweep import Sweep
from rltrain.system.terminal import say

_SIGNATURE = b"# The search replaces this file, unless you have edited it. Checksum: "


def announce_winner(sweep: Sweep, overrides: list[str]) -> None:
    winner = [line for line in overrides if _is_part_of_result(line)]
    request = sweep.compose(overrides).request
    explicit_keys = [key for key in request.explicit_keys if _is_part_of_result(f"{key}=")]
    path = _save(sweep.root, as_experiment(request.settings, explicit_keys).encode())
    from_file = shlex.quote(f"+experiment={path}")
    if _trains_alone(winner, request.settings):
        say(f"\nBest: rltrain {shlex.join(winner)}\nOr:   rltrain {from_file}")
    else:
        say(f"\nBest: rltrain {from_file}")
    if request.env_set:
        say(f"Give it the search's hydra.job.env_set for {', '.join(request.env_set)} too, which {path.name} lacks.")


def _save(root: Path, experiment: bytes) -> Path:
    """Write best.yaml, or else best_2.yaml and so on. Only a file that is as a search wrote it is replaced."""
    paths = (root / (f"best_{number}.yaml" if number > 1 else "best.yaml") for number in itertools.count(1))
    path = next(filter(_may_replace, paths))
    if path.name != "best.yaml":
        say(f"{root / 'best.yaml'} is not as this search wrote it, so it is kept, and the winner is in {path.name}.")
    write_atomically(path, _signed(experiment))
    return path


def _signed(experiment: bytes) -> bytes:
    return experiment + _SIGNATURE + hashlib.sha256(experiment).hexdigest()[:8].encode() + b"\n"


def _may_replace(path: Path) -> bool:
    if path.is_symlink() or not (path.is_file() and os.access(path, os.R_OK)):
        return not os.path.lexists(path)
    text = path.read_bytes()
    return text == _signed(text.rpartition(_SIGNATURE)[0]) or is_unsigned_winner(path)


def _trains_alone(overrides: list[str], settings: RunSettings) -> bool:
    """Return whether the overrides train the winner as one new run. A file among them may ask for a sweep."""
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
