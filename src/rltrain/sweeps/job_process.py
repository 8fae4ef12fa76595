"""The main function of one job's process. The sweep sends it one line of JSON, then holds the pipe open."""

import json
import os
import signal
import sys
import threading

from rltrain.config.request import Request
from rltrain.config.settings import RunSettings
from rltrain.system.exit_codes import exit_code_of


def _stop_with_the_sweep(pipe: int) -> None:
    """If the sweep is killed its end of the pipe closes, and the job saves and stops instead of living on."""
    os.read(pipe, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _train() -> int:
    order = json.loads(sys.stdin.readline())
    threading.Thread(target=_stop_with_the_sweep, args=(sys.stdin.fileno(),), daemon=True).start()
    from rltrain.training.launch import launch

    request = Request(RunSettings.parse(order["settings"]), frozenset(order["typed"]), frozenset(order["automatic"]))
    return launch(request, cores=order["cores"]).exit_code


if __name__ == "__main__":
    sys.exit(exit_code_of(_train))
