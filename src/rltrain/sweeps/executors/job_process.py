"""The main function of one job's process. The sweep sends it its request and its cores, then holds the pipe open."""

import os
import pickle
import signal
import sys
import threading
import time

from rltrain.system.exit_codes import exit_code_of
from rltrain.system.process import configure_process

SECONDS_TO_SAVE = 600


def _stop_with_the_sweep(pipe: int) -> None:
    """Make the job save and stop once the sweep's end of the pipe closes, as it does when the sweep is killed."""
    os.read(pipe, 1)
    while True:  # a repeated signal ends a job whose env has hung
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(SECONDS_TO_SAVE)


def _train() -> int:
    request, cores = pickle.load(sys.stdin.buffer)  # JSON would turn a user's keys into text
    threading.Thread(target=_stop_with_the_sweep, args=(sys.stdin.fileno(),), daemon=True).start()
    from rltrain.training.launch import launch
    from rltrain.training.start import Caller

    return launch(request, Caller("sweep", cores)).exit_code


if __name__ == "__main__":
    configure_process()
    sys.exit(exit_code_of(_train))
