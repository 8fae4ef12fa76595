"""The trainer's side of a tracker, which starts a follower process and logs that process's messages.

A follower only reads the run's folder, so a slow or failing library or server cannot slow training.
"""

import logging
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rltrain.runs.folder import RunFolder
from rltrain.system.imports import require_extra
from rltrain.trackers.record import tracker_action
from rltrain.trust.approvals import approve

log = logging.getLogger("rltrain")

SECONDS_TO_FINISH = 60


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        require_extra(name, name)


def forget_records(folder: RunFolder) -> None:
    """Make the trackers begin new records, because another run is taking over the folder."""
    for state_file in folder.path.glob("trackers/*.json"):
        state_file.unlink()


class Tracker:
    def __init__(self, name: str, folder: RunFolder, in_sweep: bool) -> None:
        self.name = name
        arguments = name, str(folder.path.resolve()), in_sweep
        # The follower gets this sys.path, so that a folder named wandb in the working folder cannot shadow the library.
        imports = f"import sys; sys.path[:] = {sys.path!r}; from rltrain.trackers.follower import follow"
        self.process = subprocess.Popen(
            [sys.executable, "-c", f"{imports}; follow{arguments}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            encoding="utf-8",
            errors="replace",
            process_group=0,
        )
        self.reader = threading.Thread(target=self._log_messages, daemon=True)
        self.reader.start()

    def _log_messages(self) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as lines:
            for line in lines:
                level, _, text = line.rstrip().partition(" ")
                log.log(logging.WARNING if level == "warning" else logging.INFO, "%s", text)
        if code := self.process.wait():
            log.warning("%s ended with exit code %s. Training does not depend on it.", self.name, code)


@contextmanager
def tracking(names: Sequence[str], folder: RunFolder, in_sweep: bool) -> Iterator[None]:
    approve(tracker_action(name, folder.path) for name in names)
    trackers = [Tracker(name, folder, in_sweep) for name in dict.fromkeys(names)]
    try:
        yield
    finally:
        deadline = time.monotonic() + SECONDS_TO_FINISH
        for tracker in trackers:
            assert tracker.process.stdin is not None
            tracker.process.stdin.close()  # the follower then sends what is left, and exits
        for tracker in trackers:
            tracker.reader.join(max(0, deadline - time.monotonic()))
            if tracker.reader.is_alive():
                log.warning("%s is still sending, in the background, as process %s.", tracker.name, tracker.process.pid)
