"""Finds and ends the programs that an env has started and left running.

They are identified by a mark: an environment variable that they inherit, even if they leave their parent's session.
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
    """Mark the programs that start in this block, so that they are ended when this process exits.

    They are not ended when their env closes, since the other copies in this process may be using them.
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
    """Return this process's mark. A fork gets a new one, because it must not end its parent's programs."""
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
            programs |= _find(marks, groups)  # they may have started more programs in the meantime


def _find(marks: Collection[str], groups: Collection[int]) -> set[psutil.Process]:
    this_process = psutil.Process()
    matches = set()
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if process.create_time() < this_process.create_time() or process in matches:
                continue
            if os.getpgid(pid) in groups or any(name in marks for name in process.environ()):
                matches |= {process, *process.children(recursive=True)}
    return {process for process in matches - {this_process} if _is_alive(process) and not _is_resource_tracker(process)}


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _is_resource_tracker(process: psutil.Process) -> bool:
    """Recognise Python's resource tracker, which must stay to free shared memory, and then exits by itself."""
    with suppress(psutil.Error):
        return any("multiprocessing.resource_tracker" in argument for argument in process.cmdline())
    return False
