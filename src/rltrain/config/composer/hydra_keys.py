"""Checks what a user sets in Hydra's own config. Each key either has its effect, or is refused with the reason."""

from collections.abc import Collection, Mapping
from typing import Any

from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from rltrain.config.composer.sources import GROUPS
from rltrain.config.keys import flatten
from rltrain.config.overrides import check_tags
from rltrain.errors import InputError, suggest

OTHER_SWEEPERS = (
    "rltrain has its own sweeper. To search with Optuna, give -m, an interval or choices, and search.trials."
)

# These keys of `hydra` work, and so do the keys within them.
SUPPORTED = (
    "mode",
    "searchpath",
    "run.dir",
    "sweep.dir",
    "sweep.subdir",
    "sweep.mode",
    "launcher",
    "sweeper.params",
    "sweeper.max_batch_size",
    "job.name",
    "job.env_set",
    "job.env_copy",
    "job.config.override_dirname.kv_sep",
    "job.config.override_dirname.item_sep",
    "job.config.override_dirname.exclude_keys",
)
_LOGGING = (
    "rltrain writes train.log in the run's folder, debug messages included. Set up other logging in your own code."
)
_FILLED_IN = "it is filled in for each job, and can only be read."
_HELP = "rltrain's help cannot be changed."
# Each has the values that ask for what rltrain does anyway, and the reason for refusing any other.
REFUSED: dict[str, tuple[tuple[object, ...], str]] = {
    "job.chdir": (
        (False, None),
        "a resume finds your modules from the working folder. Give your code ${hydra:runtime.output_dir}.",
    ),
    "output_subdir": ((None,), "the run's folder has config.yaml, which repeats the run as +experiment=."),
    "verbose": ((False,), _LOGGING),
    "job_logging": ((), _LOGGING),
    "hydra_logging": ((), _LOGGING),
    "callbacks": (({},), "use callbacks.NAME._target_, which runs in every job and is resumed with it."),
    "sweeper._target_": (("hydra._internal.core_plugins.basic_sweeper.BasicSweeper",), OTHER_SWEEPERS),
    "help": ((), _HELP),
    "hydra_help": ((), _HELP),
    **dict.fromkeys(
        ("job.id", "job.num", "job.override_dirname", "job.config_name", "overrides", "runtime"), ((), _FILLED_IN)
    ),
}
_SILENT_LOGGING = ("none", "disabled", None)


def _within(key: str, section: str) -> bool:
    return f"{key}.".startswith(f"hydra.{section}.")


def keys_in(values: dict[str, Any]) -> set[str]:
    """Return those of Hydra's own keys that a file sets. An empty heading sets nothing."""
    flat = flatten({"hydra": values.get("hydra") or {}})
    return {key for key, value in flat.items() if value != {}}


def check_override(override: Override) -> None:
    line = override.input_line
    if override.key_or_group == "hydra" and not isinstance(override.value(), dict):
        raise InputError(f"{line}: give one of its keys, as in hydra.run.dir=out.")
    if override.is_hydra_override() and override.is_sweep_override():
        raise InputError(f"{line}: Hydra's own keys cannot be swept. Give one value, in quotes if it has commas.")
    if override.is_hydra_override() and override.is_delete():
        raise InputError(f"{line}: Hydra's own keys cannot be removed. Give it another value, such as null.")
    if override.package is not None and override.key_or_group in (*GROUPS, "experiment"):
        raise InputError(f"{line}: {override.key_or_group} has one place in the config. Leave out @{override.package}.")
    check_tags(override)


def check_choices(choices: Mapping[str, object]) -> None:
    """Refuse the user's choices for Hydra's own groups, where they would have no effect."""
    for group in ("hydra/job_logging", "hydra/hydra_logging"):
        if choices.get(group) not in _SILENT_LOGGING:
            raise InputError(f"{group}={choices[group]} is not supported: {_LOGGING}")
    if choices.get("hydra/sweeper", "basic") != "basic":
        raise InputError(f"hydra/sweeper={choices['hydra/sweeper']} is not supported: {OTHER_SWEEPERS}")


def check_keys(hydra: DictConfig, keys: Collection[str]) -> None:
    """Refuse those of the dotted `keys`, which the user has set, that would have no effect."""
    for key in sorted(keys):
        if refused := next((name for name in REFUSED if _within(key, name)), None):
            accepted, reason = REFUSED[refused]
            if OmegaConf.select(hydra, refused) not in accepted:
                raise InputError(f"hydra.{refused} is not supported: {reason}")
        elif _within(key, "launcher") and is_local(hydra) and key != "hydra.launcher._target_":
            raise InputError(f"{key} needs a launcher, such as hydra/launcher=submitit_slurm.")
        elif not any(_within(key, name) for name in SUPPORTED):
            raise InputError(f"unknown key {key}. {suggest(key, [f'hydra.{name}' for name in SUPPORTED])}")
    if hydra.sweeper.max_batch_size is not None and hydra.sweeper.max_batch_size < 1:
        raise InputError("hydra.sweeper.max_batch_size should be at least 1, or null.")


def check_single_run(hydra: DictConfig, on_command_line: Collection[str]) -> None:
    """Refuse the keys of a sweep in a command that starts none. A file may still say where its sweeps would go."""
    if keys := sorted(key for key in on_command_line if _within(key, "sweep") or key == "hydra.sweeper.max_batch_size"):
        raise InputError(f"{keys[0]} is for a sweep. Add -m, or leave it out.")
    if hydra.mode != RunMode.RUN and (hydra.sweeper.params or not is_local(hydra)):
        key = "hydra.sweeper.params" if hydra.sweeper.params else "hydra/launcher"
        raise InputError(f"{key} is for a sweep. Add -m, or hydra.mode=RUN for one run on this machine.")


def is_local(hydra: DictConfig) -> bool:
    return str(hydra.launcher._target_).endswith(".BasicLauncher")
