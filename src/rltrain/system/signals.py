"""Turns signals into a request to save, which the runner meets at its next update boundary."""

import os
import signal
import threading
from types import FrameType
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class Signals:
    """Under submitit, SIGTERM only warns of what may come, so the run saves and goes on; and submitit's own handler
    of SIGUSR2, which requeues the job and exits at once, is called only after the save.
    """

    def __init__(self) -> None:
        self.stop = 0  # the number of the signal that asked to stop
        self.save = False
        self.under_submitit = "SUBMITIT_EXECUTOR" in os.environ
        self.previous: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            self.previous = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS}
        return self

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == self.stop == signal.SIGINT:
            raise KeyboardInterrupt
        if number == signal.SIGTERM and self.under_submitit:
            self.save = True
        else:
            self.stop = number

    def __exit__(self, *exception: Any) -> None:
        for number, handler in self.previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.under_submitit and self.stop != signal.SIGINT and callable(requeue := self.previous.get(self.stop)):
            requeue(self.stop, None)
