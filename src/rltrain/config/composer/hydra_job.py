"""Works out a job's folder, number and environment variables from Hydra's config.

Hydra itself creates no folder. Its keys for one become `run_dir`, so a mistake leaves nothing behind.
"""

import copy
import logging
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from rltrain.config.composer.sources import GIVEN_GROUP
from rltrain.config.keys import map_tree
from rltrain.config.omega import escaped, from_omega, to_omega
from rltrain.config.overrides import spell
from rltrain.config.request import PER_LAUNCH
from rltrain.config.variables import WITH_ARGUMENTS, argument_mappings
from rltrain.errors import InputError
from rltrain.trust.secrets import is_interpolation, variables_in

log = logging.getLogger("rltrain")

# Entries of hydra.runtime.choices, which is the one part of Hydra's config that takes further keys.
_FOLDER_KEY = "rltrain_folder_key"
_HAS_SUBDIR = "rltrain_has_subdir"
_LAUNCHED = "rltrain_launched_job"
LAUNCHED_KEY = f"hydra.runtime.choices.{_LAUNCHED}"

_HYDRAS_FOLDER = re.compile(r"\$\{hydra:(runtime\.output_dir|run\.dir|sweep\.dir)\}")
_STAND_IN = "rltrain_stand_in"
_NAMED_FOLDER = "runs/${hydra:job.name}_${now:%Y%m%d-%H%M%S-%f}"


def choose_folder(cfg: DictConfig, in_files: Collection[str], on_command_line: Collection[str]) -> None:
    """Make `run_dir` say where the run or the sweep goes, whichever key the user gave for that."""
    hydra = cfg.hydra
    is_sweep = hydra.mode == RunMode.MULTIRUN
    mode_key = "hydra.sweep.dir" if is_sweep else "hydra.run.dir"
    templates = {
        "run_dir": _template(cfg, "run_dir"),
        "hydra.run.dir": _template(hydra.run, "dir"),
        "hydra.sweep.dir": _template(hydra.sweep, "dir"),
    }
    explicit_keys = {*in_files, *on_command_line}
    # A sweep with no folder of its own puts each job where it would go alone.
    hydras_key = mode_key if mode_key in explicit_keys else "hydra.run.dir"
    folder_keys = {"run_dir", hydras_key}
    keys = folder_keys & set(on_command_line) or {
        key for key in folder_keys & set(in_files) if templates[key] is not None
    }
    if _HYDRAS_FOLDER.search(str(templates["run_dir"])) and "run_dir" in keys:
        inner = templates[hydras_key if hydras_key in explicit_keys else mode_key]
        templates["run_dir"] = _HYDRAS_FOLDER.sub(lambda _: inner, templates["run_dir"])
    elif (
        len(keys) > 1 and templates[hydras_key] not in ("${run_dir}", templates["run_dir"]) and not was_launched(hydra)
    ):
        raise InputError(f"run_dir and {hydras_key} name different folders. Leave one out.")
    if is_sweep and "hydra.run.dir" in on_command_line and hydras_key != "hydra.run.dir":
        raise InputError("hydra.run.dir is for a single run, and this sweep has hydra.sweep.dir. Set that instead.")

    key = max(keys, default="run_dir")
    template = templates[key]
    if template is None and "hydra.job.name" in explicit_keys:
        template = _NAMED_FOLDER
    if template is None and not is_sweep and hydra.mode is None and "hydra.sweep.dir" in explicit_keys:
        log.warning("hydra.sweep.dir has no effect on a single run. Add -m, or set hydra.run.dir.")
    with open_dict(cfg):
        # The job's own keys are resolved without the hydra node, so they reach it through the resolver.
        cfg.run_dir = re.sub(r"(?<!\\)\$\{hydra\.", "${hydra:", template) if isinstance(template, str) else template
        hydra.runtime.choices[_FOLDER_KEY] = key
        hydra.runtime.choices[_HAS_SUBDIR] = is_sweep and "hydra.sweep.subdir" in explicit_keys
    if template is not None:
        hydra[mode_key.split(".")[1]].dir = "${run_dir}"


def _template(section: DictConfig, key: str) -> Any:
    return from_omega(OmegaConf.masked_copy(section, [key])).get(key)


def folder_key(hydra: DictConfig) -> str:
    return hydra.runtime.choices[_FOLDER_KEY]


def folder_to_repeat(cfg: DictConfig) -> str | None:
    """Return an override for the same folder again, if its name holds the time."""
    times = OmegaConf.get_cache(cfg)["now"]
    template = str(_template(cfg, "run_dir"))
    frozen = re.sub(r"\$\{now:([^}]*)\}", lambda match: times.get((match[1],), match[0]), template)
    return None if frozen == template else f"{folder_key(cfg.hydra)}={frozen}"


def was_launched(hydra: DictConfig) -> bool:
    """Return whether a launcher is composing this job's config again, on the machine where the job runs."""
    return _LAUNCHED in hydra.runtime.choices


def launch_override(hydra: DictConfig) -> str:
    """Return the override that has a launcher's job read the same `${hydra:job...}` as the sweep did."""
    job = {"num": hydra.job.num, "override_dirname": hydra.job.override_dirname}
    return f"++{LAUNCHED_KEY}={spell(job)}"


def number_job(cfg: DictConfig, number: int, overrides: list[str]) -> None:
    """Fill in the keys that distinguish the job from the others of its sweep. A single run is job 0."""
    hydra = cfg.hydra
    naming = hydra.job.config.override_dirname
    excluded = {*naming.exclude_keys, *PER_LAUNCH, GIVEN_GROUP}
    lines = [line for line in overrides if line.partition("=")[0].lstrip("+~") not in excluded]
    unquoted = sorted(re.sub(r"='([^']*)'$", r"=\1", line) for line in lines)
    # An interpolation among them stays text, or a secret could become part of a folder's name.
    hydra.job.override_dirname = naming.item_sep.join(unquoted).replace("=", naming.kv_sep).replace("${", "{")
    hydra.job.num = number
    hydra.job.id = str(number)
    base, subdir = folders_of(cfg)
    has_own_folder = base is not None and (subdir is not None or hydra.mode != RunMode.MULTIRUN)
    path = os.path.abspath(os.path.expanduser(os.path.join(base or "", subdir or "")))
    hydra.runtime.output_dir = escaped(path) if has_own_folder else "???"


def folders_of(cfg: DictConfig) -> tuple[str | None, str | None]:
    """Return the job's `run_dir` and `hydra.sweep.subdir`, each None unless the user gave it."""
    try:
        folders = _folders(cfg)
    except OmegaConfBaseException as error:
        raise InputError(f"the run's folder cannot be worked out: {str(error).splitlines()[0]}") from None
    if any(folders) and _is_named_by_a_secret(cfg):
        raise InputError(
            "the run's folder would be named by an argument that reads a variable, which may be a secret. "
            "Leave it out of the name. If it is no secret, give the argument as $NAME, for the shell to fill in."
        )
    return None if folders[0] is None else str(folders[0]), folders[1]


def _folders(cfg: DictConfig) -> tuple[Any, Any]:
    with as_job(cfg.hydra):
        return cfg.run_dir, cfg.hydra.sweep.subdir if cfg.hydra.runtime.choices[_HAS_SUBDIR] else None


def _is_named_by_a_secret(cfg: DictConfig) -> bool:
    """Return whether the folder's name depends on an argument that reads a variable, by trying a stand-in for each."""
    sections = {name: _template(cfg, name) for name in WITH_ARGUMENTS if name in cfg}
    if not variables_in(sections):
        return False
    for holder, key in argument_mappings(sections):
        holder[key] = map_tree(holder[key], lambda value: _STAND_IN if is_interpolation(value) else value)
    trial = copy.deepcopy(cfg)
    for name, section in sections.items():
        trial[name] = to_omega(section)
    try:
        return _STAND_IN in str(_folders(trial))
    except OmegaConfBaseException:  # it takes a part of such an argument
        return True


@contextmanager
def as_job(hydra: DictConfig) -> Iterator[None]:
    """Make `${hydra:...}` and `HydraConfig.get()` read this job's config, and set the variables of its `env_set`.

    A Hydra application that calls rltrain gets its own config back afterwards.
    """
    if HydraConfig.initialized() and HydraConfig.get() is hydra:
        yield  # setting them again would extend a variable such as PATH twice
        return
    with patch.object(HydraConfig.instance(), "cfg", SimpleNamespace(hydra=hydra)):
        variables = from_omega(hydra.job.env_set, resolve=True)
        with env_override({str(name): str(value) for name, value in variables.items()}):
            yield


def variables_of(hydra: DictConfig) -> dict[str, str]:
    with as_job(hydra):
        return {str(name): os.environ[str(name)] for name in hydra.job.env_set}


def check_references(values: Any, hydra: DictConfig) -> None:
    """Refuse a `${hydra:KEY}` that has no value, which Hydra would take for null."""

    def check(value: Any) -> None:
        for key in re.findall(r"(?<!\\)\$\{hydra:([\w./]+)\}", value) if isinstance(value, str) else ():
            if key == "runtime.output_dir" and OmegaConf.is_missing(hydra.runtime, "output_dir"):
                needed = "hydra.sweep.dir and hydra.sweep.subdir" if hydra.mode == RunMode.MULTIRUN else "run_dir"
                raise InputError(f"${{hydra:{key}}} needs a folder that is known beforehand. Set {needed}.")
            if OmegaConf.select(hydra, key, default=check, throw_on_resolution_failure=False) is check:
                raise InputError(f"${{hydra:{key}}} has no value. `rltrain --cfg hydra` shows the keys that do.")

    map_tree(values, check)


def prepare_launched_job(hydra: DictConfig) -> None:
    """Keep Hydra from adding a subfolder on the node, and resolve `env_set`, which it reads without the other keys."""
    restore_job_number(hydra)
    hydra.sweep.subdir = "."
    hydra.job.env_set = escaped(variables_of(hydra))


def restore_job_number(hydra: DictConfig) -> None:
    """Put back the sweep's own numbering. A launcher counts only the jobs that it was given."""
    job = hydra.runtime.choices[_LAUNCHED]
    OmegaConf.set_readonly(hydra, False)
    hydra.job.num = job.num
    hydra.job.id = str(job.num)
    hydra.job.override_dirname = job.override_dirname
