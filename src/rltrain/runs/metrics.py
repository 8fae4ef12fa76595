"""Writes and reads metrics.jsonl, and mirrors it for TensorBoard."""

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
    lines = path.read_bytes().splitlines() if path.is_file() else []
    return parse_rows([line for line in lines if containing in line])


def parse_rows(lines: list[bytes]) -> list[Row]:
    """Return the rows that are whole, since a kill can cut the last one short."""
    rows = []
    for line in lines:
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            rows.append(row)
    return rows


def rows_with(path: Path, tag: str) -> list[Row]:
    return [row for row in read_rows(path, json.dumps(tag).encode()) if tag in row]


class MetricsLog:
    """Opening it drops the rows after `steps`, which training will log again, so each step appears once."""

    def __init__(self, folder: RunFolder, steps: int, hyperparameters: dict[str, str | float]) -> None:
        self.folder = folder
        self.hyperparameters = hyperparameters
        self._open([row for row in read_rows(folder.metrics_file) if row["step"] <= steps])

    def _open(self, rows: list[Row]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb
        from tensorboard.summary.writer.record_writer import RecordWriter

        write_atomically(self.folder.metrics_file, "".join(json.dumps(row) + "\n" for row in rows).encode())
        self.lines = self.folder.metrics_file.open("a")
        self.last_step = rows[-1]["step"] if rows else None

        now = time.time()
        self.event_type = Event
        self.events = RecordWriter(self._next_event_file(now).open("wb"))
        self.events.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
        # A restart at step 0 makes an open TensorBoard forget what it has read. It ignores the first that it meets.
        restart = Event(wall_time=now, step=0, session_log=SessionLog(status=SessionLog.START))
        for _ in range(2):
            self.events.write(restart.SerializeToString())
        self.events.write(Event(wall_time=now, summary=hparams_pb(self.hyperparameters)).SerializeToString())
        for row in rows:
            self._mirror(row, now - rows[-1].get("time/seconds", 0) + row.get("time/seconds", 0))
        self.events.flush()

    def _next_event_file(self, now: float) -> Path:
        """Empty the earlier event files, since not every reader honours a restart, and return a later name.

        An open TensorBoard moves on only from a file that still exists, and only to a later name.
        """
        stamp = now
        for old in self.folder.path.glob("events.out.tfevents.*.rltrain"):
            old.write_bytes(b"")
            with suppress(ValueError):
                stamp = max(stamp, float(old.stem.removeprefix("events.out.tfevents.")) + 0.001)
        return self.folder.path / f"events.out.tfevents.{stamp:.3f}.rltrain"

    def _mirror(self, row: Row, wall_time: float) -> None:
        event = self.event_type(wall_time=wall_time, step=row["step"])
        for tag, value in row.items():
            if tag != "step":
                event.summary.value.add(tag=tag, simple_value=value)
        self.events.write(event.SerializeToString())

    def write(self, row: Row) -> None:
        row = {tag: value for tag, value in row.items() if math.isfinite(value)}
        if row["step"] == self.last_step:  # a stopped run was told to end at the step that it had reached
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
