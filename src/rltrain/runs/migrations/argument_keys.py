"""Recovers the keys of mappings within arguments, which a checkpoint of format 1 turned into text."""

import json
from contextlib import suppress
from typing import Any

from rltrain.errors import InputError
from rltrain.runs.folder import RunFolder


def restore_argument_keys(config: dict[str, Any], folder: RunFolder) -> dict[str, Any]:
    """Return a checkpoint's config with the arguments of config.yaml, wherever only the types of their keys differ."""
    with suppress(InputError):  # a checkpoint opens without config.yaml too
        written = folder.read_config()
        for section in ("env", "network"):
            arguments = written[section].get("kwargs") if isinstance(written.get(section), dict) else None
            if _as_text(arguments) == _as_text(config[section]["kwargs"]):
                config[section]["kwargs"] = arguments
        if _as_text(written.get("wrappers")) == _as_text(config["wrappers"]):
            config["wrappers"] = written["wrappers"]
    return config


def _as_text(value: Any) -> str:
    return json.dumps(json.loads(json.dumps(value, default=repr)), sort_keys=True)
