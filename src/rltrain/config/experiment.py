"""Writes a request as an experiment file."""

from collections.abc import Iterable
from typing import Any

from rltrain.config.keys import assign, find, holds_arguments
from rltrain.config.omega import escaped
from rltrain.config.settings import RunSettings
from rltrain.config.yaml_files import to_yaml


def as_experiment(settings: RunSettings, explicit_keys: Iterable[str]) -> str:
    """Return YAML that sets the `explicit_keys`, the algorithm, the env, the preset and all of the user's arguments."""
    values = settings.model_dump()
    keys = {*explicit_keys, "algo.name", "env.id", "preset"}
    experiment: dict[str, Any] = {}
    if any(key.startswith("wrappers") for key in keys):
        experiment = {"defaults": [{"override /wrappers": "none"}], "wrappers": values["wrappers"]}
    keys = {key for key in keys if not holds_arguments(key) and key != "wrappers"}
    keys |= {"callbacks"} if settings.callbacks else set()
    keys |= {"algo.kind"} if settings.has_own_algorithm else set()
    keys |= {f"{section}.kwargs" for section in ("env", "eval", "network") if values[section]["kwargs"]}
    keys |= {"network.encoder"} if settings.network.is_custom else set()
    # A list or a mapping is written whole too, if the user set one of its items.
    for key in sorted({".".join(key.split(".")[:2]) for key in keys}):
        assign(experiment, key, find(values, key))
    return "# @package _global_\n" + to_yaml(escaped(experiment))
