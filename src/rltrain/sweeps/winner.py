"""A search's best settings, as a command and as an experiment file."""

import shlex
from typing import Any

import yaml

from rltrain.config.request import Request
from rltrain.config.settings import lookup
from rltrain.runs.files import write_atomically
from rltrain.sweeps.sweep import Sweep
from rltrain.system.terminal import say


def announce_winner(sweep: Sweep, overrides: list[str]) -> None:
    winner = [line for line in overrides if _is_part_of_result(line)]
    path = sweep.root / "best.yaml"
    write_atomically(path, _as_experiment(sweep.compose(winner)).encode())
    say(f"\nBest: rltrain {shlex.join(winner)}")
    say(f"Or:   rltrain {shlex.quote(f'+experiment={path}')}")


def _is_part_of_result(line: str) -> bool:
    return not line.lstrip("+").startswith(("search", "jobs=", "max_minutes=", "hydra"))


def _as_experiment(request: Request) -> str:
    values = request.settings.model_dump()
    keys = {key for key in request.typed if _is_part_of_result(f"{key}=")} | {"algo.name", "env.id", "preset"}
    keys = {key for key in keys if not key.startswith("env.kwargs")}
    keys |= {f"env.kwargs.{key}" for key in values["env"]["kwargs"]}
    keys |= {"network.encoder"} if request.settings.network.is_custom else set()
    experiment: dict[str, Any] = {}
    if any(key.startswith("wrappers") for key in keys):
        experiment = {"defaults": [{"override /wrappers": "none"}], "wrappers": values["wrappers"]}
    for key in sorted(key for key in keys if not key.startswith("wrappers")):
        *sections, last = key.split(".")
        holder = experiment
        for section in sections:
            holder = holder.setdefault(section, {})
        holder[last] = lookup(values, key)
    return "# @package _global_\n" + yaml.safe_dump(experiment, sort_keys=False, allow_unicode=True)
