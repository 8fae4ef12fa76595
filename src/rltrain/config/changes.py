"""The record of the settings that resumes have changed in a run.

An entry has the `step`, the dotted `key`, and its values `from` and `to`. An absent value is left out.
"""

import copy
import json
from collections.abc import Iterator, Sequence
from typing import Any

from rltrain.config.keys import ABSENT, assign, identical

Change = dict[str, Any]


def as_json(value: Any) -> Any:
    """Return the value as a summary holds it: the keys of its mappings are text."""
    return json.loads(json.dumps(value, default=repr))


def with_changes(record: list[Change], step: int, changes: dict[str, tuple[Any, Any]]) -> list[Change]:
    """Return the record with `changes` added, which hold each key's new value and its old one.

    A value that was replaced at the step where it was given has had no effect, and is left out.
    """
    record = list(record)
    for key, (new, old) in changes.items():
        if replaced := next((entry for entry in record if (entry["step"], entry["key"]) == (step, key)), None):
            record.remove(replaced)
            old = replaced.get("from", ABSENT)
        if not identical(new, old):
            values = {name: as_json(value) for name, value in (("from", old), ("to", new)) if value is not ABSENT}
            record.append({"step": step, "key": key} | values)
    return record


def earlier_configs(config: dict[str, Any], record: Sequence[Change]) -> Iterator[dict[str, Any]]:
    """Yield the config as it was before each change, from the latest change back to the first."""
    for change in reversed(record):
        config = copy.deepcopy(config)
        assign(config, change["key"], change.get("from", ABSENT))
        yield config


def describe_changes(record: Sequence[Change]) -> str:
    """Return text such as "algo.lr=0.0001 algo.epochs=4 from step 300", which is empty for an empty record."""
    by_step: dict[int, list[str]] = {}
    for change in record:
        value = change.get("to")
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        by_step.setdefault(change["step"], []).append(f"{change['key']}={text}")
    return ", ".join(f"{' '.join(keys)} from step {step:,}" for step, keys in by_step.items())
