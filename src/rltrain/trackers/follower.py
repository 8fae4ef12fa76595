"""A tracker's own process. It sends whatever is new in a run's folder, until the trainer closes its stdin.

Each tracker has a module `NAME_record` with a class `Record`. That continues the record whose "id" is in the state, or
else begins one, and its `location` says where the user can view it.
"""

import importlib
import os
import select
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from rltrain.runs.folder import RunFolder
from rltrain.runs.locks import hold_lock
from rltrain.runs.metrics import Row, parse_rows
from rltrain.system.process import configure_process
from rltrain.system.signals import STOP_SIGNALS
from rltrain.trackers.record import TrackerState

POLL_SECONDS = 2
RETRY_SECONDS = 30
# A follower waits this long for the follower of an earlier launch to finish.
LOCK_TIMEOUT_SECONDS = 600


class Follower:
    def __init__(self, name: str, folder: RunFolder, in_sweep: bool) -> None:
        self.name = name
        self.folder = folder
        self.sweep = folder.path.parent if in_sweep else None
        self.state = TrackerState(folder.path / "trackers" / f"{name}.json")
        self.read_up_to = b"", 0  # the last line that was processed, and the offset of its end

    def open(self) -> Any:
        module = importlib.import_module(f"rltrain.trackers.{self.name}_record")
        record = module.Record(self.folder.path, self.sweep, self.folder.read_config(), self.state)
        self.state.save()
        return record

    def send_updates(self, record: Any) -> None:
        lines, position = self._new_lines()
        if rows := [row for row in map(self._unsent_part, parse_rows(lines)) if len(row) > 1]:
            record.add_rows(rows)
            earlier_tags = self.state["tags"] if rows[-1]["step"] == self.state.get("step") else []
            self.state |= {"step": rows[-1]["step"], "tags": [*earlier_tags, *rows[-1]]}
            self.state.save()
        self.read_up_to = position
        for path in sorted(self.folder.path.glob("videos/step_*.mp4")):
            if (step := int(path.stem.removeprefix("step_"))) > self.state.get("video", -1):
                record.add_video(path, step)
                self.state["video"] = step
                self.state.save()

    def _new_lines(self) -> tuple[list[bytes], tuple[bytes, int]]:
        last_line, end = self.read_up_to
        with self.folder.metrics_file.open("rb") as file:
            file.seek(end - len(last_line))
            if file.read(len(last_line)) != last_line:  # the file has been rewritten
                last_line, end = b"", file.seek(0)
            lines = [line for line in file if line.endswith(b"\n")]
        return lines, (lines[-1] if lines else last_line, end + sum(map(len, lines)))

    def _unsent_part(self, row: Row) -> Row:
        """Drop what was sent already. After a kill, the run repeats some steps and logs the same numbers again."""
        sent = self.state.get("step", -1)
        if row["step"] == sent:
            return {tag: value for tag, value in row.items() if tag == "step" or tag not in self.state["tags"]}
        return row if row["step"] > sent else {}

    def close(self, record: Any) -> None:
        summary = self.folder.read_summary()
        status = summary.get("status", "running")
        record.close(summary | {"status": "died" if status == "running" else status})


def follow(name: str, path: str, in_sweep: bool) -> None:
    configure_process()
    # Schedulers signal every process of a job, but this one must still send the last rows.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    messages = os.dup(1)
    os.dup2(2, 1)  # the library's own output must not mix with these messages

    def say(line: str) -> None:
        with suppress(OSError):
            os.write(messages, f"{line}\n".encode(errors="replace"))

    lock_file = Path(path, "trackers", f"{name}.lock")
    with hold_lock(lock_file, f"another process is sending to {name}.", LOCK_TIMEOUT_SECONDS):
        follower = Follower(name, RunFolder(path), in_sweep)
        record = None
        has_warned = False
        is_last = False
        while True:
            pause = POLL_SECONDS
            try:
                if record is None:
                    record = follower.open()
                    say(f"info {name:10}{record.location}")
                follower.send_updates(record)
                if is_last:
                    follower.close(record)
            except Exception as error:
                pause = RETRY_SECONDS
                cause = f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
                if is_last:
                    remedy = f"To send it, resume with log.trackers=[{name}]."
                    say(f"warning {name} lacks part of this run ({cause}). {remedy}")
                elif not has_warned:
                    say(f"warning {name} failed ({cause}). Training goes on, and it will be tried again.")
                has_warned = True
            if is_last:
                return
            is_last = bool(select.select([sys.stdin], [], [], pause)[0])
