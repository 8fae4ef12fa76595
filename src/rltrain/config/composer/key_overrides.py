"""Applies the overrides of single keys, such as `algo.lr=1e-3`, and of `hydra.sweeper.params`. Hydra does the rest."""

import re
from collections.abc import Callable
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.types import Override
from hydra.core.utils import env_override
from omegaconf import DictConfig, OmegaConf, open_dict

from rltrain.config.composer.sources import GROUPS
from rltrain.config.defaults import add_run_defaults
from rltrain.config.keys import ABSENT, assign, find, flatten, holds_arguments, lay_over
from rltrain.config.omega import from_omega, to_omega
from rltrain.config.overrides import parse, protect_paths, spell
from rltrain.errors import InputError

PARAMS = "hydra.sweeper.params"


def set_keys(
    cfg: DictConfig, overrides: list[Override], add_algorithm_defaults: Callable[[dict[str, Any], bool], None]
) -> None:
    """Add the defaults and the overrides to the composed files, in place.

    `add_algorithm_defaults` is told whether an override or an interpolation needs those defaults already.
    """
    values = from_omega(cfg)
    hydra = values.pop("hydra")
    add_run_defaults(values)
    changing_defaults = [override for override in overrides if _changes_algorithm_default(override)]
    _apply(values, [override for override in overrides if override not in changing_defaults])
    is_needed = bool(changing_defaults or re.search(r"\$\{[^}]*algo", repr([values, hydra])))
    variables = {name: str(text) for name, text in hydra["job"]["env_set"].items() if "${" not in str(text)}
    with env_override(variables):  # a user's algorithm may read them as it is imported
        add_algorithm_defaults(values, is_needed)
    _apply(values, changing_defaults)
    with open_dict(cfg):
        for key in set(cfg) - {"hydra"}:
            del cfg[key]
        cfg.merge_with(to_omega(values))


def sets_key(override: Override) -> bool:
    """Return whether the override sets or removes one of rltrain's keys, rather than a group or a key of Hydra's."""
    key = override.key_or_group
    is_choice = key in (*GROUPS, "experiment") and not isinstance(override.value(), dict)
    return not (is_choice or key.startswith("hydra") or "/" in key or override.package)


def _changes_algorithm_default(override: Override) -> bool:
    """Return whether the override removes a key of the algorithm, or sets only a part of its value."""
    key = override.key_or_group
    return key.startswith("algo.") and (override.is_delete() or key.count(".") > 1)


def env_kwargs(draft: DictConfig, overrides: list[Override]) -> Any:
    """Return the `env.kwargs` of a partly composed config, with the command line's values."""
    values = from_omega(draft)
    _apply(values, [each for each in overrides if each.key_or_group.startswith("env.kwargs") and not each.is_delete()])
    kwargs = OmegaConf.select(to_omega(values), "env.kwargs")
    return kwargs if isinstance(kwargs, DictConfig) else {}


def _apply(values: dict[str, Any], overrides: list[Override]) -> None:
    """Apply the overrides of single keys. Hydra would take the 0 of `bonus.0` for text, beside a user's own key 0.

    No key needs a `+`, since the settings classes refuse an unknown one, and suggest the nearest name.
    """
    for override in filter(sets_key, overrides):
        key = override.key_or_group
        if override.is_delete():
            if find(values, key) is ABSENT:
                raise InputError(f"there is no {key} to remove. `rltrain --cfg job` shows what is set.")
            if override.value() not in (None, find(values, key)):
                raise InputError(f"{override.input_line} removes nothing, since {key} has another value.")
            assign(values, key, ABSENT)
        elif key in ("algo.name", "network.name"):
            raise InputError(f"{key} only labels what is chosen. Write {key.removesuffix('.name')}={override.value()}.")
        else:
            lay_over(values, key, override.value())


def keys_set_by(overrides: list[Override]) -> set[str]:
    values = {override.key_or_group: override.value() for override in overrides if "/" not in override.key_or_group}
    return set(flatten(values))


def sets_params(override: Override) -> bool:
    return f"{override.key_or_group}.".startswith(f"{PARAMS}.")


def set_params(cfg: DictConfig, override: Override) -> None:
    """Apply an override of the params. Their keys hold dots, which Hydra would take for nesting."""
    changes = {} if override.value() is None else flatten({override.key_or_group: override.value()})
    if PARAMS in changes and changes.pop(PARAMS) != {}:
        raise InputError(f"{override.input_line}: give a key and its values, as in {PARAMS}.seed=\"'0,1'\".")
    kept = (from_omega(cfg.hydra.sweeper).get("params") or {}) if changes else {}
    cfg.hydra.sweeper.params = kept | {key.removeprefix(f"{PARAMS}."): value for key, value in changes.items()}


def params_as_overrides(cfg: DictConfig, on_command_line: list[Override], loader: ConfigLoader) -> list[Override]:
    """Return the params as overrides, without those that the command line replaces."""
    lines = []
    for key, value in flatten(from_omega(cfg.hydra.sweeper).get("params") or {}).items():
        text = value if isinstance(value, str) else spell(value)
        # Interpolations are resolved now, as in Hydra, but for those that belong to one job or may be secrets.
        if "${" in text and "${hydra:" not in text and not (holds_arguments(key.lstrip("+")) and "oc.env:" in text):
            text = OmegaConf.create({"text": text}, parent=cfg).text
        lines.append(f"{key}={text}")
    replaced = {override.key_or_group for override in on_command_line}
    params = parse(protect_paths(lines, sweeping=True), loader)
    return [override for override in params if override.key_or_group not in replaced]
