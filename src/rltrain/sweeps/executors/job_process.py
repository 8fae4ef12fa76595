"""Imports torch and rltrain once, and then forks a process for each job that the sweep sends, one at a time.

This parent never trains, so each job starts with no CUDA context, no OpenMP threads and none of the user's modules.
Its standard input is a socket. The sweep sends a job on it, and gets back the exit code.
"""

import gc
import importlib
import os
import pickle
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection

from rltrain.system.exit_codes import exit_code_of
from rltrain.system.process import configure_process
from rltrain.system.signals import STOP_SIGNALS

SECONDS_TO_SAVE = 600
STOP = b""  # the message that asks a job to save and stop


def _stop_with_the_sweep(sweep: Connection) -> None:
    """Make the job save and stop when the sweep asks, or when its end of the socket closes, as when it is killed."""
    with suppress(EOFError, OSError):
        while sweep.recv_bytes() == STOP:
            os.kill(os.getpid(), signal.SIGTERM)
    while True:  # a repeated signal ends a job whose env has hung
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(SECONDS_TO_SAVE)


def _train(message: bytes, sweep: Connection) -> int:
    threading.Thread(target=_stop_with_the_sweep, args=(sweep,), daemon=True).start()
    request, cores = pickle.loads(message)  # JSON would turn a user's keys into text
    from rltrain.training.launch import launch
    from rltrain.training.start import Caller

    return launch(request, Caller("sweep", cores)).exit_code


def _fork_jobs(sweep: Connection) -> bytes:
    """Return a job's message, in the job's own process. The parent never returns, and exits with the sweep."""
    # A scheduler signals every process. The parent must outlive that, to report how the job has ended.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    with suppress(EOFError, OSError):
        while True:
            if (message := sweep.recv_bytes()) == STOP:  # that job had ended already
                continue
            if not (job := os.fork()):
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                return message
            sweep.send(os.waitstatus_to_exitcode(os.waitpid(job, 0)[1]))
    os._exit(0)


def main() -> None:
    configure_process()
    if sys.platform == "linux":  # the system libraries of macOS do not survive a fork
        importlib.import_module("rltrain.training.launch")
    gc.freeze()  # a collection in a job would otherwise copy all of the parent's memory
    sweep = Connection(os.dup(sys.stdin.fileno()))
    message = _fork_jobs(sweep)
    sys.exit(exit_code_of(lambda: _train(message, sweep)))


if __name__ == "__main__":
    main()
