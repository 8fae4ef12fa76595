"""Notices when an environment variable that a run depends on has changed, and decides what a resume does then.

A run stores only checksums, since any value may be a secret. It has them for the variables that its settings read
with `${oc.env:...}`, and for those that `hydra.job.env_set` sets.
"""

import hashlib
import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
from torch import Tensor

from rltrain.config.keys import ABSENT
from rltrain.config.settings import RunSettings
from rltrain.config.variables import arguments_in, is_secret_name
from rltrain.errors import InputError
from rltrain.runs.folder import RunFolder
from rltrain.trust.approvals import private_key
from rltrain.trust.secrets import MARK, SHORTEST_MASKED, is_interpolation, leaves, revealed, variables_in

log = logging.getLogger("rltrain")

ENV_SET = "env_set"  # the summary's entry for hydra.job.env_set
# Text of this length counts as a token, whatever its name. Saved state holds such text only masked.
SHORTEST_TOKEN = 12


@lru_cache(64)
def _checksum(name: str, value: str | None, key: bytes) -> str:
    """Return a checksum that is slow to compute and has six hex digits. A key's ID and a colon may come first."""
    key_id = f"{hashlib.sha256(key).hexdigest()[:6]}:" if key else ""
    return key_id + hashlib.pbkdf2_hmac("sha256", ascii(value).encode(), name.encode() + key, 100_000, 3).hex()


def _matches(name: str, value: str | None, stored: str) -> bool | None:
    """Return whether the value has the stored checksum, or None if that was made with another user's key."""
    checksum = _checksum(name, value, private_key() if ":" in stored else b"")
    return checksum == stored if checksum[:-6] == stored[:-6] else None


def _checksums(config: dict[str, Any]) -> dict[str, str]:
    """Return them by `$NAME`. Only a secret's needs the user's private key, so the others compare between machines."""
    keys = {name: private_key() if _is_secret(name, config) else b"" for name in variables_in(config)}
    return {f"${name}": _checksum(name, os.environ.get(name), key) for name, key in keys.items()}


def _changed_variables(config: dict[str, Any], checksums: dict[str, str]) -> list[str]:
    recorded = [name for name in dict.fromkeys(variables_in(config)) if f"${name}" in checksums]
    return [name for name in recorded if _matches(name, os.environ.get(name), str(checksums[f"${name}"])) is False]


def _keys_that_read(name: str, config: dict[str, Any]) -> list[str]:
    return [key for key, value in arguments_in(config) if name in variables_in(value)]


def _is_secret(name: str, config: dict[str, Any]) -> bool:
    return any(map(is_secret_name, [name, *_keys_that_read(name, config)]))


def variable_checksums(settings: RunSettings, folder: RunFolder, has_begun: bool) -> dict[str, str]:
    """Return the checksums from when the run began, so that a renewed token does not change its group in a report."""
    first = folder.read_summary().get("variables", {}) if has_begun else {}
    return {name: first.get(name, checksum) for name, checksum in _checksums(settings.model_dump()).items()}


def name_changed_variables(settings: RunSettings, folder: RunFolder) -> bool:
    """Warn of each variable that has changed since the run began, and return whether any has."""
    config = settings.model_dump()
    changed = _changed_variables(config, folder.read_summary().get("variables", {}))
    # A variable that is unset and has no default gets an error of its own later.
    changed = [name for name in changed if name in os.environ or f"${{oc.env:{name}}}" not in repr(config)]
    for name in changed:
        state = "has another value than" if name in os.environ else "is not set now, but it was set"
        log.warning("The variable %s %s when this run began.", name, state)
    return bool(changed)


class VariableRecord:
    """The variables' checksums and the step at which each has changed, as a checkpoint holds them."""

    def __init__(self, settings: RunSettings) -> None:
        self.checksums = _checksums(settings.model_dump())
        self.changes: list[dict[str, Any]] = []

    def save(self) -> dict[str, Any]:
        return {"checksums": self.checksums, "changes": self.changes}

    def load(self, tree: dict[str, Any]) -> list[str]:
        """Return the reasons why the resume is not exact. Refuse a new value that the saved state might undo.

        The old value is stored nowhere, so nothing can tell which part of that state came from it.
        """
        config = tree["config"]
        saved = tree["variables"]
        changed = _changed_variables(config, saved["checksums"])
        # A variable that is no longer set or read has been renamed or replaced, and is checked as a changed setting.
        changed = [name for name in changed if name in os.environ or f"${name}" in self.checksums]
        not_secret = [name for name in changed if not _is_secret(name, config)]
        for name in not_secret:
            value = os.environ.get(name, "")
            is_token = len(value) >= SHORTEST_TOKEN and not re.fullmatch(r"[-+\d.eE]+|[\[{].*", value)
            if not is_token and (keys := [key for key in _keys_that_read(name, config) if _has_saved_state(key, tree)]):
                raise InputError(
                    f"the variable {name} has changed, and the saved state may hold its old value in {keys[0]}. "
                    f"Set it back. To change the argument, also give its new value: rltrain resume RUN {keys[0]}=VALUE"
                )
        self.changes = [*saved["changes"], *({"step": tree["steps"], "variable": name} for name in changed)]
        return [f"the variable {name} has changed" for name in not_secret]


def _has_saved_state(key: str, tree: dict[str, Any]) -> bool:
    """Return whether a resume loads state over what the user's code builds from this argument."""
    section, name, *_ = key.split(".")
    rank = tree["ranks"][0]
    if section == "callbacks":
        state = rank["callbacks"]["states"].get(name, {})
        entries = state.get("attributes", {}).get("values", {}).values()
        has_arrays = any(isinstance(leaf, Tensor | np.ndarray) for entry in entries for leaf in leaves(entry["state"]))
        return "state_dict" in state or has_arrays or not all(entry["is_constant"] for entry in entries)
    if section in ("env", "wrappers"):
        return has_env_state(tree)
    return section == "network"


def has_env_state(tree: dict[str, Any]) -> bool:
    envs = [env for rank in tree["ranks"] for env in rank["collector"]["envs"]]
    return any("state_dict" in layer for env in envs for layer in env.get("state", {}).values())


def replaced_secrets(changes: dict[str, tuple[Any, Any]]) -> dict[str, str]:
    """Return the value that takes the place of each old interpolation, given the changed keys' new and old values."""
    replacements: dict[str, str] = {}
    for key, (new, old) in changes.items():
        if new is ABSENT or len(list(leaves(new))) != len(list(leaves(old))):
            continue
        for now, before in zip(leaves(new), leaves(old)):
            if is_interpolation(before):
                replacements |= {f"{MARK}{name}}}": value for name, value in _renamed_variable(now, before).items()}
                replacements[before] = str(revealed(now, key))
    return replacements


def stand_ins(changes: dict[str, tuple[Any, Any]], folder: RunFolder) -> dict[str, Any]:
    """Return the new value of each changed key whose old value reads a variable that is no longer set.

    It stands in for the old value. If it is too short to be masked in the saved state, it has to equal the old value.
    """
    checksums = folder.read_summary().get("variables", {})
    values = {}
    for key, (new, old) in changes.items():
        with suppress(InputError):
            revealed(old, key)  # an unset variable may have a default
            continue
        values[key] = new
        for name in (name for name in variables_in(old) if name not in os.environ):
            value = _renamed_variable(new, old).get(name, str(revealed(new, key)))
            if len(value) < SHORTEST_MASKED and not _matches(name, value, str(checksums.get(f"${name}"))):
                raise InputError(
                    f"{key} was {old}, and the saved state may hold what was built from that value. "
                    f"Export {name} for this one resume, so that rltrain can replace it."
                )
    return values


def _renamed_variable(new: Any, old: Any) -> dict[str, str]:
    """If `new` reads one variable in place of one that `old` reads, map the old name to the new variable's value."""
    lost = [name for name in variables_in(old) if name not in variables_in(new)]
    gained = [name for name in variables_in(new) if name not in variables_in(old) and name in os.environ]
    return {lost[0]: os.environ[gained[0]]} if len(lost) == len(gained) == 1 else {}


def record_of(env_set: Mapping[str, str], values: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """Return two checksums for each variable: of its text as written, which tells jobs apart, and of its value."""
    record = {}
    for name, text in env_set.items():
        key = private_key() if any(map(is_secret_name, [name, *variables_in(text)])) else b""
        record[name] = {"text": _checksum(name, text, key), "value": _checksum(name, values.get(name), key)}
    return record


def is_same_job(env_set: Mapping[str, str], summary: dict[str, Any]) -> bool:
    """Return whether the run was started with this `env_set` as written. A run without a record may be any job's."""
    if (record := summary.get(ENV_SET)) is None:
        return True
    matches = (_matches(name, text, record[name]["text"]) for name, text in env_set.items())
    return record.keys() == env_set.keys() and False not in matches


def check_job_variables(folder: RunFolder, env_set: Mapping[str, str], to_train: bool) -> None:
    """Warn of each `env_set` variable that differs from the run's. If one is unset, refuse to train."""
    if (record := folder.read_summary().get(ENV_SET)) is None:
        return
    for name in sorted({*record, *env_set}):
        if name not in record:
            log.warning("This run began without hydra.job.env_set.%s.", name)
        elif name not in os.environ:
            cause = f"{folder.path} was trained with hydra.job.env_set.{name}, whose value is not stored."
            if to_train:
                raise InputError(f"{cause} Export {name} with that value first, or repeat the training command.")
            log.warning("%s Export %s, or this may be another env.", cause, name)
        elif _matches(name, os.environ[name], record[name]["value"]) is False:
            log.warning("The variable %s has another value than hydra.job.env_set gave it when this run began.", name)
