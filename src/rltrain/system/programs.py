"""Finds and ends the programs that an env has started and left running.

They are known by a mark: an environment variable, which they inherit even if they leave their parent's session.
"""

import atexit
import os
import signal
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache

import psutil

# How long a program has between SIGTERM and SIGKILL.
GRACE_SECONDS = 1


def new_mark() -> str:
    return f"RLTRAIN_ENV_{uuid.uuid4().hex}"


@contextmanager
def programs_end_at_exit() -> Iterator[None]:
    """A program that is started in this block ends with this process, if nothing has ended it before.

    It is not ended with its env, since the other copies in this process may be using it.
    """
    mark = _own_mark(os.getpid())
    is_outermost = mark not in os.environ
    os.environ[mark] = "1"
    try:
        yield
    finally:
        if is_outermost:
            os.environ.pop(mark, None)


@cache
def _own_mark(pid: int) -> str:
    """A fork gets a mark of its own, and must not end its parent's programs."""
    mark = new_mark()
    atexit.register(lambda: end_programs([mark]) if os.getpid() == pid else None)
    return mark


def end_programs(marks: Collection[str], groups: Collection[int] = ()) -> None:
    """End the processes that have one of these marks or process groups, and their descendants, except this one."""
    programs = _find(marks, groups)
    for number in (signal.SIGTERM, signal.SIGKILL):
        for program in programs:
            with suppress(psutil.Error):
                program.send_signal(number)
        deadline = time.monotonic() + GRACE_SECONDS
        while any(map(_is_alive, programs)) and time.monotonic() < deadline:
            time.sleep(0.01)
        if programs:
            programs |= _find(marks, groups)  # those may have started others meanwhile


def _find(marks: Collection[str], groups: Collection[int]) -> set[psutil.Process]:
    own = psutil.Process()
    found = set()
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if process.create_time() < own.create_time() or process in found:
                continue
            if os.getpgid(pid) in groups or any(name in marks for name in process.environ()):
                found |= {process, *process.children(recursive=True)}
    return {process for process in found - {own} if _is_alive(process) and not _ends_by_itself(process)}


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _ends_by_itself(process: psutil.Process) -> bool:
    """Python's resource tracker frees the shared memory of the processes that have ended, and then follows them."""
    with suppress(psutil.Error):
        return any("multiprocessing.resource_tracker" in argument for argument in process.cmdline())
    return False
