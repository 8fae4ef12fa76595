"""The programs that an env starts obey signals, and do not outlive it."""

import signal
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from harness import slow, wait_until

from rltrain.envs.backends.sync import SyncEnvs
from rltrain.envs.backends.workers import AsyncEnvs
from rltrain.envs.building.description import probe_spaces
from rltrain.envs.factory import EnvFactory
from rltrain.errors import RunError

SCRIPT = """
import os, signal
from rltrain.envs.backends.sync import SyncEnvs
from rltrain.envs.backends.workers import AsyncEnvs
from rltrain.envs.building.description import probe_spaces
from rltrain.envs.factory import EnvFactory
factory, spaces = EnvFactory("outside_envs:Careless"), probe_spaces(EnvFactory("outside_envs:Short"))
"""


def in_a_worker(name, **kwargs):
    spaces = probe_spaces(EnvFactory("outside_envs:Short"))
    return closing(AsyncEnvs(EnvFactory(f"outside_envs:{name}", kwargs), spaces, 1, 1, 20))


def running():
    pids = list(map(int, Path("programs").read_text().split()))
    assert pids
    found = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            found += [pid] if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE else []
    return found


def test_a_worker_outlasts_sigterm_but_its_programs_and_forks_do_not():
    with in_a_worker("Restarting") as envs:
        envs.workers[0].process.send_signal(signal.SIGTERM)
        assert envs.reset(0)["observation"].tolist() == [[[0]]]


@pytest.mark.parametrize(("fault", "message"), [("crash", "died with exit code -9"), slow("hang", "no answer")])
def test_nothing_is_left_of_a_failed_worker(fault, message):
    with in_a_worker("Careless", fault=fault) as envs, pytest.raises(RunError, match=message):
        envs.reset(0)
        assert len(running()) >= 2
        envs.timeout = 1
        envs.step(np.zeros((1, 1, 1), np.int64))
    assert running() == []


def test_a_worker_closes_its_envs_and_ends_their_programs_when_the_trainer_is_killed():
    ending = "envs = AsyncEnvs(factory, spaces, 1, 1, 20); os.kill(os.getpid(), signal.SIGKILL)"
    assert subprocess.run([sys.executable, "-c", SCRIPT + ending]).returncode == -signal.SIGKILL
    wait_until(lambda: not running(), 20)
    assert Path("closed").exists()


def test_the_programs_of_a_copy_in_the_trainer_end_with_it_but_no_other_does():
    ending = "SyncEnvs(factory, spaces, [0]); os.system('sleep 60 & echo $! > other'); raise KeyboardInterrupt"
    subprocess.run([sys.executable, "-c", SCRIPT + ending], stderr=subprocess.DEVNULL)
    other = psutil.Process(int(Path("other").read_text()))
    status = other.status()
    other.kill()
    assert running() == [] and status != psutil.STATUS_ZOMBIE


def test_a_copy_that_fails_to_close_does_not_leave_the_others_open():
    envs = SyncEnvs(EnvFactory("outside_envs:Claiming"), probe_spaces(EnvFactory("outside_envs:Short")), [0, 1])
    Path("copy_0").rmdir()
    with pytest.raises(FileNotFoundError):
        envs.close()
    assert not Path("copy_1").exists()
