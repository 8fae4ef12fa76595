"""The file in a run's folder that identifies the run's record at a tracker."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from rltrain.runs.files import write_atomically
from rltrain.trust.approvals import Action, approve

DEFAULT_PROJECT = "rltrain"


class TrackerState(dict[str, Any]):
    """A JSON file with the record's ID and how much has been sent. Without this file, a new record begins."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with suppress(OSError, ValueError):
            self.update(json.loads(path.read_bytes()))

    def save(self) -> None:
        approve([_action(self)])
        self.path.parent.mkdir(exist_ok=True)
        write_atomically(self.path, json.dumps(self).encode(), durable=False)


def tracker_action(name: str, folder: Path) -> Action:
    """Describe sending this run to a tracker. An approval holds for this run's record only."""
    return _action(TrackerState(folder / "trackers" / f"{name}.json"))


def _action(state: TrackerState) -> Action:
    """Identify the run by its record, or by its folder until it has one."""
    name = state.path.stem
    record = [state.get(key) for key in ("id", "project", "group")] if "id" in state else str(state.path.resolve())
    return Action(f"send its results to {name} (log.trackers=[] prevents that)", ["tracker", name, record])
