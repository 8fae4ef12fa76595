"""Turns signals into a request to save, which the runner meets at its next update boundary."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# One request often arrives twice: sent to a whole job, and passed on by a parent.
ECHO_SECONDS = 0.5


class Interrupted(BaseException):
    """A request to stop came during work that can be done again after a resume."""


class Abandoned(KeyboardInterrupt):
    """A request to stop was repeated, so the process leaves without saving."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


class Signals:
    """Under submitit, SIGTERM only warns of what may come, so the run saves and goes on; and submitit's own handler
    of SIGUSR2, which requeues the job and exits at once, is called only after the save.
    """

    def __init__(self) -> None:
        self.stop = 0  # the number of the signal that asked to stop
        self.save = False
        self.is_saving = False
        self.is_interruptible = False
        self.asked_at = 0.0
        self.under_submitit = "SUBMITIT_EXECUTOR" in os.environ
        self.previous: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            numbers = [number for number in STOP_SIGNALS if not (under_nohup and number == signal.SIGHUP)]
            self.previous = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGTERM and self.under_submitit:
            self.save = True
        elif number != self.stop:
            self.stop = number
            self.asked_at = time.monotonic()
            if self.is_interruptible:
                self.is_interruptible = False
                raise Interrupted
        elif number == signal.SIGINT or not self._may_wait(number):
            raise Abandoned(number)

    def _may_wait(self, number: int) -> bool:
        # A closing terminal hangs up more than once.
        return number == signal.SIGHUP or self.is_saving or time.monotonic() - self.asked_at < ECHO_SECONDS

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Raises `Interrupted` as soon as a stop is asked for, even from within an env's own waiting."""
        self.is_interruptible = True
        try:
            if self.stop:
                raise Interrupted
            yield
        finally:
            self.is_interruptible = False

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Only a second Ctrl-C cuts this short."""
        self.is_saving = True
        self.save = False
        try:
            yield
        finally:
            self.is_saving = False

    def __exit__(self, *exception: Any) -> None:
        for number, handler in self.previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.under_submitit and self.stop != signal.SIGINT and callable(requeue := self.previous.get(self.stop)):
            requeue(self.stop, None)
