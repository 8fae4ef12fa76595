"""Reports an env that hangs or crashes in the trainer's own process."""

import faulthandler
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from rltrain.errors import RunError

log = logging.getLogger("rltrain")

# A process ignores this signal by default, and little else uses it.
ALARM = signal.SIGURG
# Time is counted in ticks, so that a suspended process does not seem to have hung.
TICKS = 10
# An env that cannot be interrupted gets this long to return, and then the process exits.
GRACE_SECONDS = 10


class _Alarm(BaseException):
    """It is no Exception, so that an env's own handler does not catch it."""


def no_answer(name: str, seconds: float) -> str:
    return f"{name} gave no answer in {seconds:g} s. If the env is that slow, raise env.timeout_seconds."


class Watchdog:
    def __init__(self, name: str, timeout: float) -> None:
        self.name = name
        self.timeout = timeout
        self.ticks_left: list[float] | None = None  # of the call in progress, which has a list of its own
        self.is_closed = threading.Event()
        self.stack = ExitStack()
        self.can_interrupt = threading.current_thread() is threading.main_thread()
        if not faulthandler.is_enabled() and sys.__stderr__:
            with suppress(OSError, ValueError):  # a segfault then prints the line of the env that caused it
                faulthandler.enable(sys.__stderr__, all_threads=False)
                self.stack.callback(faulthandler.disable)
        if self.can_interrupt:
            self.previous = signal.signal(ALARM, self._interrupt)
            self.stack.callback(self._restore_handler)
        thread = threading.Thread(target=self._watch, daemon=True)
        thread.start()
        self.stack.callback(thread.join)
        self.stack.callback(self.is_closed.set)

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...], patience: float) -> Any:
        """Call `function`, and raise an error if it takes longer than `patience` timeouts."""
        try:
            self.ticks_left = [TICKS * patience]
            return function(*arguments)
        except _Alarm:
            raise RunError(no_answer(self.name, self.timeout * patience)) from None
        finally:
            self.ticks_left = None

    def _watch(self) -> None:
        while not self.is_closed.wait(min(self.timeout / TICKS, threading.TIMEOUT_MAX)):
            if (ticks_left := self.ticks_left) is None:
                continue
            ticks_left[0] -= 1
            if ticks_left[0] < 0:
                if self.can_interrupt:
                    signal.pthread_kill(threading.main_thread().ident or 0, ALARM)
                if not self.is_closed.wait(GRACE_SECONDS) and self.ticks_left is ticks_left:
                    log.error("%s It cannot be interrupted, so the process exits.", no_answer(self.name, self.timeout))
                    os._exit(1)

    def _interrupt(self, number: int, frame: Any) -> None:
        if self.ticks_left and self.ticks_left[0] < 0:
            raise _Alarm
        if callable(self.previous):  # it may belong to another batch of envs
            self.previous(number, frame)

    def _restore_handler(self) -> None:
        if signal.getsignal(ALARM) == self._interrupt:
            signal.signal(ALARM, self.previous or signal.SIG_DFL)

    def close(self) -> None:
        self.stack.close()
