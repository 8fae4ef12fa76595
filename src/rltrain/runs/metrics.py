"""metrics.jsonl, and its mirror for TensorBoard."""

import json
import math
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from rltrain.runs.files import write_atomically
from rltrain.runs.folder import RunFolder

Row = dict[str, Any]


def read_rows(path: Path, containing: bytes = b"") -> list[Row]:
    """The rows that are whole: a kill can cut the last one short."""
    rows = []
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        try:
            row = json.loads(line) if containing in line else None
        except ValueError:
            continue
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            rows.append(row)
    return rows


class MetricsLog:
    """Opening it drops the rows after `steps`, which are about to be made again, so each step appears once."""

    def __init__(self, folder: RunFolder, steps: int, hyperparameters: dict[str, Any]) -> None:
        self.folder = folder
        self.hyperparameters = hyperparameters
        self._open([row for row in read_rows(folder.metrics_file) if row["step"] <= steps])

    def _open(self, rows: list[Row]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb
        from tensorboard.summary.writer.record_writer import RecordWriter

        write_atomically(self.folder.metrics_file, "".join(json.dumps(row) + "\n" for row in rows).encode())
        self.lines = self.folder.metrics_file.open("a")
        self.last_step = rows[-1]["step"] if rows else None

        # Not every reader of event files honours their purge marker, so they are written afresh.
        for old in self.folder.path.glob("events.out.tfevents.*.rltrain"):
            old.unlink()
        now = time.time()
        self.event_type = Event
        self.events = RecordWriter((self.folder.path / f"events.out.tfevents.{now:.3f}.rltrain").open("wb"))
        shown = {
            key: value if isinstance(value, int | float) else str(value) for key, value in self.hyperparameters.items()
        }
        self.events.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
        self.events.write(Event(wall_time=now, summary=hparams_pb(shown)).SerializeToString())
        for row in rows:
            self._mirror(row, now - rows[-1].get("time/seconds", 0) + row.get("time/seconds", 0))
        self.events.flush()

    def _mirror(self, row: Row, wall_time: float) -> None:
        event = self.event_type(wall_time=wall_time, step=row["step"])
        for tag, value in row.items():
            if tag != "step":
                event.summary.value.add(tag=tag, simple_value=value)
        self.events.write(event.SerializeToString())

    def write(self, row: Row) -> None:
        row = {tag: value for tag, value in row.items() if math.isfinite(value)}
        if row["step"] == self.last_step:  # a stopped run that is told to end where it stands
            self.close()
            *earlier, last = read_rows(self.folder.metrics_file)
            self._open([*earlier, last | row])
            return
        self.last_step = row["step"]
        self.lines.write(json.dumps(row) + "\n")
        self.lines.flush()
        self._mirror(row, time.time())
        self.events.flush()

    def close(self) -> None:
        for file in (self.lines, self.events):
            with suppress(OSError):  # each row was flushed, and any failure raised, when it was written
                file.close()
