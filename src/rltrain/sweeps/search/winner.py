"""Saves a search's best settings as an experiment file, and prints the command that trains them."""

import hashlib
import itertools
import os
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rltrain.config.keys import assign, find, holds_arguments
from rltrain.config.omega import escaped
from rltrain.config.settings import RunSettings
from rltrain.config.yaml_files import to_yaml
from rltrain.runs.files import write_atomically
from rltrain.runs.migrations.searches import is_unsigned_winner
from rltrain.sweeps.sweep import Sweep
from rltrain.system.terminal import say

_KEYS_OF_THE_SWEEP = ("search", "jobs", "max_minutes", "run_dir", "hydra")
_SIGNATURE = b"# The search replaces this file, unless you have edited it. Checksum: "


def announce_winner(sweep: Sweep, overrides: list[str]) -> None:
    request = sweep.compose(overrides).request
    explicit_keys = [key for key in request.explicit_keys if key.partition(".")[0] not in _KEYS_OF_THE_SWEEP]
    path = _save(sweep.root, as_experiment(request.settings, explicit_keys).encode())
    say(f"\nBest: rltrain {shlex.quote(f'+experiment={path}')}")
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


def as_experiment(settings: RunSettings, explicit_keys: Iterable[str]) -> str:
    """Return YAML that sets the `explicit_keys`, the algorithm, the env, the preset and all of the user's arguments."""
    values = settings.model_dump()
    keys = {*explicit_keys, "algo.name", "env.id", "preset"}
    experiment: dict[str, Any] = {}
    if any(key.startswith("wrappers") for key in keys):
        experiment = {"defaults": [{"override /wrappers": "none"}], "wrappers": values["wrappers"]}
    keys = {key for key in keys if not holds_arguments(key) and key != "wrappers"}
    keys |= {"callbacks"} if settings.callbacks else set()
    keys = {"constraints" if key.startswith("constraints.") else key for key in keys}  # their names may hold dots
    keys |= {"algo.kind"} if settings.has_own_algorithm else set()
    keys |= {f"{section}.kwargs" for section in ("env", "eval", "network") if values[section]["kwargs"]}
    keys |= {"network.encoder"} if settings.network.is_custom else set()
    # A list or a mapping is written whole too, if the user set one of its items.
    for key in sorted({".".join(key.split(".")[:2]) for key in keys}):
        assign(experiment, key, find(values, key))
    return "# @package _global_\n" + to_yaml(escaped(experiment))
