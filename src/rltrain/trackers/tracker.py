"""The trainer's side of a tracker: it starts a follower, and passes on what that has to say.

A follower only reads the run's folder, so whatever its library or its server does, training goes on at full speed.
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
    """For a folder that another run takes over."""
    for note in folder.path.glob("trackers/*.json"):
        note.unlink()


class Tracker:
    def __init__(self, name: str, folder: RunFolder, in_sweep: bool) -> None:
        self.name = name
        arguments = name, str(folder.path.resolve()), in_sweep
        # As for an env's worker: a folder named wandb in the working folder must not shadow the library.
        code = (
            f"import sys; sys.path[:] = {sys.path!r}; from rltrain.trackers.follower import follow; follow{arguments}"
        )
        self.process = subprocess.Popen(
            [sys.executable, "-c", code],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            encoding="utf-8",
            errors="replace",
            process_group=0,
        )
        self.reader = threading.Thread(target=self._pass_on_messages, daemon=True)
        self.reader.start()

    def _pass_on_messages(self) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as lines:
            for line in lines:
                level, _, text = line.rstrip().partition(" ")
                log.log(logging.WARNING if level == "warning" else logging.INFO, "%s", text)
        if code := self.process.wait():
            log.warning("%s ended with exit code %s. Training does not depend on it.", self.name, code)

    def hang_up(self) -> None:
        """It sends what is left, and ends."""
        assert self.process.stdin is not None
        self.process.stdin.close()

    def wait(self, deadline: float) -> None:
        self.reader.join(max(0, deadline - time.monotonic()))
        if self.reader.is_alive():
            log.warning(
                "%s is still sending, and goes on in the background as process %s.", self.name, self.process.pid
            )


@contextmanager
def tracking(names: Sequence[str], folder: RunFolder, in_sweep: bool) -> Iterator[None]:
    approve(tracker_action(name, folder.path) for name in names)
    trackers = [Tracker(name, folder, in_sweep) for name in dict.fromkeys(names)]
    try:
        yield
    finally:
        deadline = time.monotonic() + SECONDS_TO_FINISH
        for tracker in trackers:
            tracker.hang_up()
        for tracker in trackers:
            tracker.wait(deadline)
