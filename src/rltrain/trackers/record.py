"""A run's record at a tracker, and the note of it that the run's folder keeps."""

import json
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any

from rltrain.runs.files import write_atomically
from rltrain.runs.metrics import Row
from rltrain.trust.approvals import Action, approve

DEFAULT_PROJECT = "rltrain"


class Note(dict[str, Any]):
    """A small JSON file. Without it, a new record begins."""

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
    return _action(Note(folder / "trackers" / f"{name}.json"))


def _action(note: Note) -> Action:
    """Until a run has a record, it goes by its folder."""
    name = note.path.stem
    record = [note.get(key) for key in ("id", "project", "group")] if "id" in note else str(note.path.resolve())
    return Action(f"send its results to {name} (log.trackers=[] prevents that)", ["tracker", name, record])


class Record(ABC):
    """Constructing one continues the record whose "id" the `note` has, or clears the note and begins a new one.

    `sweep` is the folder of the run's sweep, if it is in one.
    """

    location: str  # where to look at it

    @abstractmethod
    def __init__(self, folder: Path, sweep: Path | None, config: dict[str, Any], note: Note) -> None: ...

    @abstractmethod
    def add_rows(self, rows: list[Row]) -> None: ...

    @abstractmethod
    def add_video(self, path: Path, step: int) -> None: ...

    @abstractmethod
    def close(self, summary: dict[str, Any]) -> None:
        """Its status is "finished", "stopped", "failed" or "died"."""
