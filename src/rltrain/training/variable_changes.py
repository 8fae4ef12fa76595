"""Tells that an environment variable has another value than before, from a checksum in the run's summary."""

import hashlib
import logging
import os
from functools import lru_cache

from rltrain.config.settings import RunSettings
from rltrain.runs.folder import RunFolder
from rltrain.system.secrets import variables_in

log = logging.getLogger("rltrain")


def variable_checksums(settings: RunSettings, folder: RunFolder, has_begun: bool = True) -> dict[str, str]:
    """Return them by `$NAME`, as they were when the run began, so that a renewed token does not change its group."""
    now = _checksums_now(settings)
    first = folder.read_summary().get("variables", {}) if has_begun else {}
    return {name: first.get(name, each) for name, each in now.items()}


def name_changed_variables(settings: RunSettings, folder: RunFolder) -> bool:
    """Return whether there are any."""
    first = variable_checksums(settings, folder)
    changed = [name for name, now in _checksums_now(settings).items() if first[name] != now]
    for name in changed:
        state = "has another value than" if name[1:] in os.environ else "is not set, as it was"
        log.warning("The variable %s %s when this run began.", name[1:], state)
    return bool(changed)


def _checksums_now(settings: RunSettings) -> dict[str, str]:
    return {f"${name}": checksum(name, os.environ.get(name)) for name in variables_in(settings.model_dump())}


@lru_cache(64)
def checksum(name: str, value: str | None) -> str:
    """It is slow to compute and only 24 bits long, so that it is of little use for guessing the value."""
    return hashlib.pbkdf2_hmac("sha256", ascii(value).encode(), name.encode(), 100_000, 3).hex()
