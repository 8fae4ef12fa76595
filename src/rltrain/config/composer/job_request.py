"""Turns the config that Hydra has composed for a job into a checked request."""

import re
from contextlib import suppress
from typing import Any

from omegaconf import DictConfig, OmegaConf

from rltrain.config.automatic import shorter_warm_ups
from rltrain.config.composer.hydra_job import as_job, check_references
from rltrain.config.defaults import add_algorithm_defaults, add_run_defaults
from rltrain.config.keys import lookup
from rltrain.config.omega import from_omega, to_omega
from rltrain.config.request import Request, is_left_open
from rltrain.config.resume_rules import shipped_key
from rltrain.config.scenarios import read_scenarios
from rltrain.config.settings import RunSettings
from rltrain.config.stored import read_settings
from rltrain.config.variables import name_secrets
from rltrain.errors import InputError
from rltrain.runs.folder import RunFolder

# Entries of hydra.runtime.choices, in which the loader records what the user set and what they left to `auto`.
TYPED_ENTRY = "rltrain_typed_keys"
AUTOMATIC_ENTRY = "rltrain_automatic_groups"
KIND_ENTRY = "rltrain_yaml_kind"  # the algo.kind in the shipped YAML that was chosen


def job_values(cfg: DictConfig, hydra_cfg: DictConfig, resolve: bool = True) -> dict[str, Any]:
    """Return all keys but Hydra's own, with their defaults. `${now:...}` keeps the value that it first had in `cfg`."""
    choices = hydra_cfg.runtime.choices
    values = from_omega(OmegaConf.masked_copy(cfg, [str(key) for key in cfg if key != "hydra"]))
    with as_job(hydra_cfg):
        check_references(values, hydra_cfg)
        explicit_keys = dict(choices[TYPED_ENTRY])
        add_run_defaults(values, explicit_keys)
        add_algorithm_defaults(values, choices[KIND_ENTRY], explicit_keys)
        job = to_omega(values)
        OmegaConf.copy_cache(cfg, job)
        values = from_omega(job, resolve)
        name_secrets(values)
    OmegaConf.copy_cache(job, cfg)
    return values


def request_from(cfg: DictConfig, hydra_cfg: DictConfig) -> Request:
    """Check a composed config, and return it as a request."""
    typed = dict(hydra_cfg.runtime.choices[TYPED_ENTRY])
    values = job_values(cfg, hydra_cfg)
    if isinstance(values.get("eval"), dict):
        values["eval"]["options"] = read_scenarios(values["eval"].get("options"))
    keys = frozenset(key for key in typed if not is_left_open(key, lookup(values, key)))
    automatic = frozenset(hydra_cfg.runtime.choices[AUTOMATIC_ENTRY])
    written = from_omega(hydra_cfg.job.env_set).items()
    env_set = {str(name): str(text) for name, text in written if name not in hydra_cfg.job.env_copy}
    try:
        with as_job(hydra_cfg):  # a user's algorithm may read the variables of `env_set`
            settings = _with_one_critic_width(_within_budget(_checked(values, keys), keys), keys)
        return Request(settings, keys, automatic, env_set=env_set, stack_name=hydra_cfg.runtime.choices.get("wrappers"))
    except InputError as error:
        files = [file for key, file in typed.items() if file and re.search(rf"\b{re.escape(key)}\b", str(error))]
        files = files or [file for key, file in typed.items() if file and f"key {key.split('.')[0]}. " in str(error)]
        raise InputError(f"{files[0]}: {error}" if files else str(error)) from None


def _within_budget(settings: RunSettings, typed: frozenset[str]) -> RunSettings:
    """Shorten the warm-ups to fit a short budget, unless the user set them or chose `preset=plain`."""
    shorter = {} if settings.preset == "plain" else shorter_warm_ups(settings.algo, settings.total_steps)
    return settings.changed({key: steps for key, steps in shorter.items() if key not in typed})


def _with_one_critic_width(settings: RunSettings, typed: frozenset[str]) -> RunSettings:
    """Let `network.critic_hidden` replace the default of `algo.critic_hidden`, which is the same setting."""
    if settings.network.critic_hidden is None or settings.algo.get("critic_hidden") is None:
        return settings
    if not shipped_key("algo.critic_hidden", settings):
        return settings
    if "algo.critic_hidden" in typed:
        raise InputError("algo.critic_hidden and network.critic_hidden are the same setting. Give only one of them.")
    return settings.changed({"algo.critic_hidden": None})


def _checked(values: dict[str, Any], typed: frozenset[str]) -> RunSettings:
    try:
        return RunSettings.parse(values).with_algo_checked()
    except InputError:
        # The user's keys may clash only with today's defaults, which a stored run does not use.
        folder = RunFolder(str(values.get("run_dir")))
        with suppress(InputError):
            if values.get("run_dir") and folder.holds_run():
                return read_settings(folder).changed({key: lookup(values, key) for key in typed}).with_algo_checked()
        raise
