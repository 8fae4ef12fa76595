"""A search's best settings, as a command and as an experiment file."""

import shlex

from rltrain.config.experiment import as_experiment
from rltrain.runs.files import write_atomically
from rltrain.sweeps.sweep import Sweep
from rltrain.system.terminal import say


def announce_winner(sweep: Sweep, overrides: list[str]) -> None:
    winner = [line for line in overrides if _is_part_of_result(line)]
    path = sweep.root / "best.yaml"
    request = sweep.compose(winner)
    typed = [key for key in request.typed if _is_part_of_result(f"{key}=")]
    write_atomically(path, as_experiment(request.settings, typed).encode())
    say(f"\nBest: rltrain {shlex.join(winner)}")
    say(f"Or:   rltrain {shlex.quote(f'+experiment={path}')}")


def _is_part_of_result(line: str) -> bool:
    return not line.lstrip("+").startswith(("search", "jobs=", "max_minutes=", "hydra"))
