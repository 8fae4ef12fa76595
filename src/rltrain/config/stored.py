"""Reads a run's settings from its folder, and writes them there."""

from typing import Any

from rltrain.config.request import PER_LAUNCH
from rltrain.config.settings import RunSettings
from rltrain.config.trust import actions_to_repeat, actions_to_train
from rltrain.config.yaml_files import with_text_quoted
from rltrain.errors import InputError
from rltrain.runs.folder import RunFolder
from rltrain.trust.approvals import approve, require_approval


def read_settings(folder: RunFolder) -> RunSettings:
    """Return the stored settings. Refuse them if they would run anything that the user has not typed or trusted."""
    settings = peek_settings(folder)
    require_approval(actions_to_train(settings), folder.path)
    return settings


def peek_settings(folder: RunFolder) -> RunSettings:
    """Return the stored settings unchecked. They may be a stranger's, so build and compose nothing from them."""
    values = folder.read_config()
    try:
        return RunSettings.parse(values)
    except InputError as error:
        raise InputError(f"{folder.config_file}: {error}") from None


def write_settings(folder: RunFolder, settings: RunSettings) -> None:
    values: dict[str, Any] = settings.model_dump() | PER_LAUNCH
    approve(actions_to_train(settings) + actions_to_repeat(values))
    values["search"] |= {"trials": None, "space": {}}  # a trial is stored as one plain run
    folder.write_config(with_text_quoted(values))
