"""A run's settings, to and from its folder."""

from typing import Any

from rltrain.config.request import PER_LAUNCH
from rltrain.config.settings import RunSettings
from rltrain.errors import InputError
from rltrain.runs.folder import RunFolder


def read_settings(folder: RunFolder) -> RunSettings:
    values = folder.read_config()
    try:
        return RunSettings.parse(values)
    except InputError as error:
        raise InputError(f"{folder.config_file}: {error}") from None


def write_settings(folder: RunFolder, settings: RunSettings) -> None:
    values: dict[str, Any] = settings.model_dump() | PER_LAUNCH
    values["search"] |= {"trials": None, "space": {}}  # a trial's config is that of one plain run
    folder.write_config(values)
