"""Tells from a checksum that an environment variable has another value than before, and what a resume does then."""

import hashlib
import logging
import os
import re
from functools import lru_cache
from typing import Any

import numpy as np
from torch import Tensor

from rltrain.config.secret_names import arguments_in, is_secret_name
from rltrain.config.settings import RunSettings
from rltrain.errors import InputError
from rltrain.runs.folder import RunFolder
from rltrain.trust.approvals import private_key
from rltrain.trust.secrets import leaves, variables_in

log = logging.getLogger("rltrain")

# Text of this length, which is masked wherever saved state holds it, is taken for a token whatever its name.
SHORTEST_TOKEN = 12


def variable_checksums(settings: RunSettings, folder: RunFolder, has_begun: bool = True) -> dict[str, str]:
    """Return them by `$NAME`, as they were when the run began, so that a renewed token does not change its group."""
    first = folder.read_summary().get("variables", {}) if has_begun else {}
    return {name: first.get(name, checksum) for name, checksum in _checksums(settings.model_dump()).items()}


def name_changed_variables(settings: RunSettings, folder: RunFolder) -> bool:
    """Return whether there are any. One that is missing and has no default is left to the error that follows."""
    config = settings.model_dump()
    changed = _changed(config, variable_checksums(settings, folder))
    changed = [name for name in changed if name in os.environ or f"${{oc.env:{name}}}" not in repr(config)]
    for name in changed:
        state = "has another value than" if name in os.environ else "is not set now, but it was set"
        log.warning("The variable %s %s when this run began.", name, state)
    return bool(changed)


class VariableRecord:
    """What a checkpoint knows of the variables: their checksums, and the step at which each has changed."""

    def __init__(self, settings: RunSettings) -> None:
        self.checksums = _checksums(settings.model_dump())
        self.changes: list[dict[str, Any]] = []

    def save(self) -> dict[str, Any]:
        return {"checksums": self.checksums, "changes": self.changes}

    def load(self, tree: dict[str, Any]) -> list[str]:
        """Return why the resume is not exact. Refuse a new value that the saved state might undo.

        The old value is stored nowhere, so nothing can tell which part of that state came from it.
        """
        config = tree["config"]
        saved = tree["variables"]
        # One that is neither set nor read any more has been renamed or replaced, which is checked as a changed setting.
        changed = [
            name for name in _changed(config, saved["checksums"]) if name in os.environ or f"${name}" in self.checksums
        ]
        settings = [name for name in changed if not _is_secret(name, config)]
        for name in settings:
            value = os.environ.get(name, "")
            keys = [key for key in _readers(name, config) if _has_saved_state(key, tree)]
            if keys and (len(value) < SHORTEST_TOKEN or re.fullmatch(r"[-+\d.eE]+|[\[{].*", value)):
                raise InputError(
                    f"the variable {name} has changed, and the saved state may hold its old value in {keys[0]}. "
                    f"Set it back. To change the argument, also give its new value: rltrain resume RUN {keys[0]}=VALUE"
                )
        self.changes = [*saved["changes"], *({"step": tree["steps"], "variable": name} for name in changed)]
        return [f"the variable {name} has changed" for name in settings]


def _has_saved_state(key: str, tree: dict[str, Any]) -> bool:
    """Whether a resume loads state over what the code builds from this argument."""
    section, name, *_ = key.split(".")
    rank = tree["ranks"][0]
    if section == "callbacks":
        state = rank["callbacks"]["states"].get(name, {})
        entries = state.get("attributes", {}).get("values", {}).values()
        has_arrays = any(isinstance(each, Tensor | np.ndarray) for entry in entries for each in leaves(entry["state"]))
        return "state_dict" in state or has_arrays or not all(entry["is_constant"] for entry in entries)
    if section in ("env", "wrappers"):
        return any(
            "state_dict" in layer for env in rank["collector"]["envs"] for layer in env.get("state", {}).values()
        )
    return section == "network"


def _readers(name: str, config: dict[str, Any]) -> list[str]:
    return [key for key, value in arguments_in(config) if name in variables_in(value)]


def _is_secret(name: str, config: dict[str, Any]) -> bool:
    return any(map(is_secret_name, [name, *_readers(name, config)]))


def _changed(config: dict[str, Any], before: dict[str, str]) -> list[str]:
    """A checksum that was made with another key says nothing."""
    pairs = {name: (now, str(before.get(name, now))) for name, now in _checksums(config).items()}
    return [name[1:] for name, (now, old) in pairs.items() if now != old and now[:-6] == old[:-6]]


def _checksums(config: dict[str, Any]) -> dict[str, str]:
    """A secret's is made with the user's private key. The others need none, so they compare between machines."""
    keys = {name: private_key() if _is_secret(name, config) else b"" for name in variables_in(config)}
    return {f"${name}": checksum_of(name, os.environ.get(name), key) for name, key in keys.items()}


@lru_cache(64)
def checksum_of(name: str, value: str | None, key: bytes) -> str:
    """It is slow to compute and has only six hex digits. If there is a key, a name for it comes first, with a colon."""
    owner = f"{hashlib.sha256(key).hexdigest()[:6]}:" if key else ""
    return owner + hashlib.pbkdf2_hmac("sha256", ascii(value).encode(), name.encode() + key, 100_000, 3).hex()
