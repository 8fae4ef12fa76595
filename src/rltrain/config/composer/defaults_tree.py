"""Builds and reads Hydra's defaults list, which names the files that a config is composed of."""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from hydra.core.override_parser.types import Override
from hydra.errors import MissingConfigException
from hydra.plugins.config_source import ConfigResult

from rltrain.config.composer.hydra_internals import IConfigRepository, create_defaults_list, defaults_list
from rltrain.config.composer.hydra_keys import check_choices
from rltrain.config.composer.sources import SHIPPED
from rltrain.config.overrides import parse

_BUILD_INTERPOLATION_MAP = defaults_list._create_interpolation_map
_NO_PRESET = "preset=none"


def build(config_name: str, overrides: list[Override], repository: IConfigRepository) -> tuple[Any, Any]:
    """Return Hydra's defaults list, and the preset that the files choose. That may be a name with no file."""
    check_choices({override.key_or_group: override.value() for override in overrides})
    try:
        tree = create_defaults_list(repository, config_name, overrides, prepend_hydra=True, skip_missing=False)
    except MissingConfigException as error:
        if not (missing := error.missing_cfg_file or "").startswith("preset/") or overrides[-1:] == parse([_NO_PRESET]):
            raise
        tree, _ = build(config_name, [*overrides, *parse([_NO_PRESET])], repository)
        return tree, missing.removeprefix("preset/")
    check_choices(tree.overrides.override_choices)
    return tree, tree.overrides.known_choices.get("preset")


def stands_alone(primary: ConfigResult) -> bool:
    """Return whether a primary config's defaults list includes no files, and at most overrides some choices."""
    return all(entry.is_self() or entry.is_override() for entry in primary.defaults_list or [])


def may_choose_preset(path: str, repository: IConfigRepository) -> bool:
    """Return whether this file may name the algorithm or the env."""
    if path.startswith("hydra/") or not (file := repository.load_config(path)):
        return False
    return file.provider != SHIPPED or (path.startswith(("algo/", "env/")) and not path.startswith("algo/_"))


def interpolating_only_where_asked() -> AbstractContextManager[Any]:
    """Save Hydra the time of building a config for interpolations, for each defaults list that has none."""

    def build_map(overrides: Any, entries: list[Any], self_added: bool) -> Any:
        is_needed = any(entry.is_interpolation() for entry in entries)
        return _BUILD_INTERPOLATION_MAP(overrides, entries, self_added) if is_needed else None

    return patch.object(defaults_list, "_create_interpolation_map", build_map)
