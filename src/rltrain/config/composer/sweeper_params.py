"""Reads `hydra.sweeper.params`, which holds a sweep's overrides in its config."""

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from rltrain.config.keys import flatten, holds_arguments
from rltrain.config.omega import from_omega
from rltrain.config.overrides import parse, protect_paths, spell
from rltrain.errors import InputError

PARAMS = "hydra.sweeper.params"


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
