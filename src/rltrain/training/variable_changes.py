"""Tells that an environment variable has another value or another name than before, from the run's summary."""

import hashlib
import logging
import os
from contextlib import suppress
from functools import lru_cache
from typing import Any

from rltrain.config.keys import ABSENT
from rltrain.config.settings import RunSettings
from rltrain.errors import InputError
from rltrain.runs.folder import RunFolder
from rltrain.system.secrets import MARK, SHORTEST_MASKED, is_interpolation, leaves, revealed, variables_in

log = logging.getLogger("rltrain")


def variable_checksums(settings: RunSettings, folder: RunFolder, has_begun: bool = True) -> dict[str, str]:
    """Return them by `$NAME`, as they were when the run began, so that a renewed token does not change its group."""
    now = _checksums_now(settings)
    first = folder.read_summary().get("variables", {}) if has_begun else {}
    return {name: first.get(name, checksum) for name, checksum in now.items()}


def name_changed_variables(settings: RunSettings, folder: RunFolder) -> bool:
    """Return whether there are any."""
    first = variable_checksums(settings, folder)
    changed = [name for name, checksum in _checksums_now(settings).items() if first[name] != checksum]
    for name in changed:
        state = "has another value than" if name[1:] in os.environ else "is not set, as it was"
        log.warning("The variable %s %s when this run began.", name[1:], state)
    return bool(changed)


def replaced_secrets(found: dict[str, tuple[Any, Any]]) -> dict[str, str]:
    """Return the value that takes the place of each interpolation, given the new and old values of changed keys."""
    replaced: dict[str, str] = {}
    for key, (new, old) in found.items():
        if new is ABSENT or len(list(leaves(new))) != len(list(leaves(old))):
            continue
        for now, before in zip(leaves(new), leaves(old)):
            if is_interpolation(before):
                renamed = _renamed_variables(now, before)
                replaced |= {f"{MARK}{name}}}": value for name, value in renamed.items()}
                replaced[before] = str(revealed(now, key))
    return replaced


def stand_ins(found: dict[str, tuple[Any, Any]], folder: RunFolder) -> dict[str, Any]:
    """Return the new value of each changed key whose old value reads a variable that is no longer set.

    It stands in for the old value. A value that is too short to be masked in the saved state has to be the same one.
    """
    checksums = folder.read_summary().get("variables", {})
    values = {}
    for key, (new, old) in found.items():
        with suppress(InputError):
            revealed(old, key)  # an unset variable may have a default
            continue
        values[key] = new
        for name in (name for name in variables_in(old) if name not in os.environ):
            value = _renamed_variables(new, old).get(name, str(revealed(new, key)))
            if len(value) < SHORTEST_MASKED and _checksum(name, value) != checksums.get(f"${name}"):
                raise InputError(
                    f"{key} was {old}, and the saved state may hold what was built from that value. "
                    f"Export {name} for this one resume, so that rltrain can replace it."
                )
    return values


def _renamed_variables(new: Any, old: Any) -> dict[str, str]:
    """Return the value of the variable that `new` has gained, by the name of the one that it has lost."""
    lost = [name for name in variables_in(old) if name not in variables_in(new)]
    gained = [name for name in variables_in(new) if name not in variables_in(old) and name in os.environ]
    return {lost[0]: os.environ[gained[0]]} if len(lost) == len(gained) == 1 else {}


def _checksums_now(settings: RunSettings) -> dict[str, str]:
    return {f"${name}": _checksum(name, os.environ.get(name)) for name in variables_in(settings.model_dump())}


@lru_cache(64)
def _checksum(name: str, value: str | None) -> str:
    """It is slow to compute and only 24 bits long, so that it is of little use for guessing the value."""
    return hashlib.pbkdf2_hmac("sha256", ascii(value).encode(), name.encode(), 100_000, 3).hex()
