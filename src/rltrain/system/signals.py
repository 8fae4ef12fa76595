"""Turns signals into a request to save and stop, which the runner handles after its current update."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# A repeat within this time is the same request: a signal is often sent to a whole job and also forwarded by a parent.
ECHO_SECONDS = 0.5


class Interrupted(BaseException):
    """A stop signal arrived during work that a resume can repeat."""


class Abandoned(KeyboardInterrupt):
    """A stop signal was repeated, so the process exits without saving."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


class Signals:
    """Handles the stop signals for the duration of a `with` block.

    Under submitit, SIGTERM is only a warning, so the run saves and continues. Submitit's own SIGUSR2 handler, which
    requeues the job and exits at once, is called only after the save.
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
        elif number == signal.SIGINT or not self._can_ignore_repeat(number):
            raise Abandoned(number)

    def _can_ignore_repeat(self, number: int) -> bool:
        # A terminal that closes sends SIGHUP more than once.
        return number == signal.SIGHUP or self.is_saving or time.monotonic() - self.asked_at < ECHO_SECONDS

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Raise `Interrupted` in the block as soon as a stop signal arrives, even while an env is blocking."""
        self.is_interruptible = True
        try:
            if self.stop:
                raise Interrupted
            yield
        finally:
            self.is_interruptible = False

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Protect a save from repeated signals. Only a second Ctrl-C interrupts it."""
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
