"""Torch's threads stop spinning while the cores are shared."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
import torch
from harness import SMALL, train, wait_until

from rltrain.runtime import spinning

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only there does torch use libgomp")

SCRIPT = """
import time, torch
from rltrain.runtime import spinning

def idle_seconds():
    start = time.process_time() - time.thread_time()
    for _ in range(40):
        torch.ones(2**17)
        time.sleep(0.01)
    return time.process_time() - time.thread_time() - start

torch.set_num_threads(2)
with spinning.sleeping_team(spinning._loaded_libgomp()):
    within = idle_seconds()
print(within, idle_seconds())
"""


@pytest.mark.slow
def test_a_sleeping_team_shortens_the_spinning_only_while_it_exists(monkeypatch):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("with one core, libgomp never spins for long")
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    within, after = map(float, subprocess.check_output([sys.executable, "-c", SCRIPT]).split())
    assert within < after / 3


def test_a_team_is_held_only_while_threads_wait_for_a_core(monkeypatch):
    events = []
    share = 0.0

    @contextmanager
    def team(openmp):
        events.append("held")
        yield
        events.append("released")

    monkeypatch.setattr(spinning, "sleeping_team", team)
    monkeypatch.setattr(spinning, "_seconds_waited", lambda: {"1": share * time.monotonic()})
    monkeypatch.setattr(spinning, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(spinning, "CALM_SECONDS", 0.01)
    with spinning.sharing_cores(2):
        time.sleep(0.1)
        assert events == []
        share = 0.5
        wait_until(lambda: events == ["held"], 20)
        share = 0.0
        wait_until(lambda: events == ["held", "released"], 20)


def test_a_run_with_several_threads_is_watched_and_its_weights_stay_the_same(monkeypatch):
    monkeypatch.setattr("rltrain.training.launch.WORK_FOR_THREADS", 0)
    weights, looks = [], []

    def look(done, seconds):
        looks.append(is_shared)
        return not done.wait(0.01) and is_shared

    monkeypatch.setattr(spinning, "_cores_are_shared", look)
    for is_shared in (False, True):  # noqa: B007
        weights.append(train(f"{SMALL['ppo']} env=CartPole total_steps=32 threads=2")["weights_sha256"])
    assert weights[0] == weights[1] and set(looks) == {False, True} and torch.get_num_threads() == 1
