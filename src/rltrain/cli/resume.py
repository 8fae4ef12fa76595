"""`rltrain resume RUN` continues a stored run, with any settings that the arguments change."""

from rltrain.cli.arguments import run_and_options
from rltrain.config.keys import flatten
from rltrain.config.omega import resolved_over
from rltrain.config.request import Request
from rltrain.config.stored import read_settings
from rltrain.envs import catalog
from rltrain.errors import InputError
from rltrain.runs.folder import RunFolder

# A user may repeat `algo=ppo`, but the stored config has a whole section under that key.
_GROUP_KEYS = {"algo": "algo.name", "network": "network.name"}


def run(arguments: list[str]) -> int:
    path, options = run_and_options(arguments, "resume")
    if "run_dir" in options or "wrappers" in options:
        raise InputError("run_dir and wrappers cannot change on resume. To move a run, move its folder.")
    named_env = catalog.find_choice(options.pop("env")).identity() if isinstance(options.get("env"), str) else {}
    changes = named_env | flatten({_GROUP_KEYS.get(key, key): value for key, value in options.items()})
    stored = read_settings(RunFolder.existing(path)).changed({"run_dir": path})
    settings = stored.overridden(resolved_over(stored.model_dump(), changes))
    from rltrain.training.launch import launch

    settings = settings if {"algo.name", "algo.kind"} & changes.keys() else settings.with_algo_checked()
    return launch(Request(settings, frozenset(changes), allows_changes=True)).exit_code
