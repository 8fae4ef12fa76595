"""Envs for the tests of a sweep's executors."""

import json
import os
import signal
from pathlib import Path

import psutil
from toy_envs import Counter

_NAMES = set()
_AT_IMPORT = {
    "pid": os.getpid(),
    "parent": os.getppid(),
    "gpu": psutil.Process().environ().get("CUDA_VISIBLE_DEVICES"),  # as libraries saw it when they loaded
    "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
}


class Signalled(Counter):
    """At its step 21, sends its own process the signal whose number is in a file named `signal`, once."""

    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 21 and (order := Path("signal")).exists():
            number = int(order.read_text())
            order.unlink()
            os.kill(os.getpid(), number)
        return super().step(action)


class Reporter(Counter):
    """Writes what its process was like when it imported this module to the file `name`.json."""

    def __init__(self, name):
        super().__init__()
        _NAMES.add(name)
        Path(f"{name}.json").write_text(json.dumps(_AT_IMPORT | {"names": sorted(_NAMES)}))
        if name == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if name == "group" and "job_process" in " ".join(psutil.Process(os.getpgid(0)).cmdline()):
            os.killpg(0, signal.SIGKILL)
