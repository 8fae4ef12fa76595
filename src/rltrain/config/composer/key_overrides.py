"""Applies the overrides of single keys, such as `algo.lr=1e-3`. Hydra applies only those that choose files."""

import re
from collections.abc import Callable
from typing import Any

from hydra.core.override_parser.types import Override
from hydra.core.utils import env_override
from omegaconf import DictConfig, OmegaConf, open_dict

from rltrain.config.composer.sources import GROUPS
from rltrain.config.defaults import add_run_defaults
from rltrain.config.keys import ABSENT, assign, find, flatten, lay_over
from rltrain.config.omega import from_omega, to_omega
from rltrain.errors import InputError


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
