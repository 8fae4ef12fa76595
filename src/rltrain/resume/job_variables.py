"""Records a run's `hydra.job.env_set` in its summary, by checksums only, since any of its values may be a secret.

Each variable has two: that of its text as written, which tells jobs apart, and that of the value which the run got.
"""

import logging
import os
from collections.abc import Mapping
from typing import Any

from rltrain.config.secret_names import is_secret_name
from rltrain.errors import InputError
from rltrain.resume.variable_changes import checksum_of
from rltrain.runs.folder import RunFolder
from rltrain.trust.approvals import private_key
from rltrain.trust.secrets import variables_in

log = logging.getLogger("rltrain")

ENV_SET = "env_set"


def record_of(written: Mapping[str, str], values: Mapping[str, str]) -> dict[str, dict[str, str]]:
    record = {}
    for name, text in written.items():
        key = private_key() if any(map(is_secret_name, [name, *variables_in(text)])) else b""
        record[name] = {"text": checksum_of(name, text, key), "value": checksum_of(name, values.get(name), key)}
    return record


def _differs(name: str, text: str, stored: str) -> bool:
    """A secret's checksum begins with the name of its key. One that was made with another key says nothing."""
    now = checksum_of(name, text, private_key() if ":" in stored else b"")
    return now != stored and now.rpartition(":")[0] == stored.rpartition(":")[0]


def is_same_job(written: Mapping[str, str], summary: dict[str, Any]) -> bool:
    """A renewed token behind `${oc.env:...}` leaves it the same job. A run without a record may be any job's."""
    if (stored := summary.get(ENV_SET)) is None:
        return True
    return stored.keys() == written.keys() and not any(
        _differs(name, text, stored[name]["text"]) for name, text in written.items()
    )


def check_job_variables(folder: RunFolder, written: Mapping[str, str], to_train: bool) -> None:
    """Name each variable that is not as the run had it. Training without one could not be undone, so it is refused."""
    summary = folder.read_summary()
    if ENV_SET not in summary:
        return
    for name in sorted({*summary[ENV_SET], *written}):
        if name not in summary[ENV_SET]:
            log.warning("This run began without hydra.job.env_set.%s.", name)
        elif name not in os.environ:
            cause = f"{folder.path} was trained with hydra.job.env_set.{name}, whose value is not stored."
            if to_train:
                raise InputError(f"{cause} Export {name} with that value first, or repeat the training command.")
            log.warning("%s Export %s, or this may be another env.", cause, name)
        elif _differs(name, os.environ[name], summary[ENV_SET][name]["value"]):
            log.warning("The variable %s has another value than hydra.job.env_set gave it when this run began.", name)
