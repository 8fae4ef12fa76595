"""Envs that are divided between the trainer and workers."""

import os
import select
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
from harness import SMALL, make, slow, train

from rltrain.envs.backends import waiting
from rltrain.envs.backends.watchdog import Watchdog
from rltrain.envs.factory import EnvFactory
from rltrain.envs.random_play import random_steps
from rltrain.envs.restore.calls import Call
from rltrain.errors import RunError


def played(factory, backend):
    """Return all the steps at the end, so that a later step would show in an earlier one that it overwrote."""
    with make(factory, backend, 3) as envs:
        return [tuple(step) for step in random_steps(envs, envs.reset(0), 0, 150, np.inf)]


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("toy_envs:Leavers", {}),
        ("toy_envs:Film", {}),
        ("stateful_envs:Global", {"when": "rarely"}),
        slow("stateful_envs:Global", {"when": "rarely", "generator": "python"}),
        slow("toy_envs:Masked", {}),
        slow("gymnasium.envs.classic_control:CartPoleEnv", {}),  # its episodes end in one share at a time
    ],
)
def test_every_step_equals_that_of_the_sync_backend(name, kwargs):
    factory = EnvFactory(name, kwargs, info_keys=("absent",))
    np.testing.assert_equal(played(factory, "parallel"), played(factory, "sync"))


def test_the_trainer_holds_the_first_share_and_answers_are_copies():
    Path("my_located.py").write_text(
        "import os\nfrom toy_envs import Counter\n\nclass Located(Counter):\n"
        "    def where(self):\n        return os.getpid(), self.array\n"
    )
    with make(EnvFactory("my_located:Located"), "parallel", 3) as envs:
        answers = envs.call_all(Call("where", (), {}))
        assert [pid == os.getpid() for pid, _ in answers] == [True, True, False]
        answers[0][1][:] = 7
        assert envs.call_all(Call("where", (), {}))[0][1] == 0


@pytest.mark.slow
def test_a_run_may_change_its_backend_and_its_workers_and_stays_exact():
    line = f"{SMALL['a2c']} env=stateful_envs:Global env.kwargs.when=rarely env.num_envs=3 total_steps=720"
    line += " eval.episodes=0"
    whole = train(f"{line} env.backend=sync run_dir=whole")
    train(f"{line} env.backend=parallel threads=3 stop_at_step=240 run_dir=r")
    for backend, stop in (("async", "stop_at_step=480"), ("sync", "")):
        command = [sys.executable, "-m", "rltrain", "resume", "r", f"env.backend={backend}", "threads=2", *stop.split()]
        subprocess.run(command, check=False, capture_output=True)
    parted = train(f"{line} run_dir=r")
    assert parted["steps"] == 720 and parted["weights_sha256"] == whole["weights_sha256"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [("raise", "(?s)env 0 raised.*the arm fell off"), slow("hang", r"own share \(env 0\) gave no answer in 2 s")],
)
def test_a_failure_in_the_trainers_share_is_reported(fault, message):
    Path("my_first.py").write_text(
        "from toy_envs import Faulty\n\ndef make(fault, env_index):\n    return Faulty(fault, at=30 - 40 * env_index)\n"
    )
    before = set(psutil.Process().children())
    line = f"{SMALL['a2c']} env=my_first:make env.kwargs.fault={fault} env.backend=parallel env.timeout_seconds=2"
    with pytest.raises(RunError, match=message):
        train(f"{line} threads=2 total_steps=96 eval.episodes=0")
    assert set(psutil.Process().children()) == before


def test_the_watchdog_interrupts_code_that_catches_exceptions_and_counts_each_call_apart():
    def stubborn():
        while True:
            try:
                time.sleep(60)
            except Exception:
                continue

    with closing(Watchdog("the env", 0.2)) as watchdog:
        for _ in range(30):
            watchdog.call(time.sleep, (0.01,), 1)
        with pytest.raises(RunError, match=r"the env gave no answer in 0\.2 s"):
            watchdog.call(stubborn, (), 1)


@pytest.mark.slow
def test_a_call_that_cannot_be_interrupted_ends_the_process_with_the_error():
    code = (
        "import signal, time; from rltrain.envs.backends import watchdog; watchdog.GRACE_SECONDS = 0.1; "
        "signal.pthread_sigmask(signal.SIG_BLOCK, [watchdog.ALARM]); "
        "watchdog.Watchdog('the env', 0.1).call(time.sleep, (60,), 1)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert result.returncode == 1 and "the env gave no answer in 0.1 s" in result.stderr


def test_a_waiter_whose_spins_are_in_vain_spins_ever_less(monkeypatch):
    spun = []
    monkeypatch.setattr(waiting, "SPIN_SECONDS", -1)
    monkeypatch.setattr(os, "sched_yield", lambda: spun.append(number))
    waiter = waiting.Waiter()
    ours, theirs = socket.socketpair()
    with ours, theirs:
        for number in range(20):  # noqa: B007
            assert waiter.wait([ours.fileno()], 0) == []
        assert spun == [0, 1, 3, 7, 15]
        theirs.send(b"x")
        assert waiter.wait([ours.fileno()]) == select.select([ours.fileno()], [], [])[0] != []
