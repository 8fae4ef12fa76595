"""The parts of scripts/benchmarks/gpu_check.py that can be tried without a GPU."""

import importlib
import sys
import time
import warnings

import psutil
import pytest
import torch
from harness import ROOT


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts" / "benchmarks")
    return importlib.import_module("gpu_check")


def test_only_a_real_wait_is_counted(gpu_check, monkeypatch):
    notice = "Synchronization debug mode is a prototype feature and does not yet detect all synchronizing operations"
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: warnings.warn(notice, stacklevel=1))

    def wait_twice():
        for _ in range(2):
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    assert [gpu_check.count_waits(work, torch.device("cuda"))[1] for work in (list, wait_twice)] == [0, 2]


def test_a_child_that_hangs_is_heard_at_once_and_killed_with_its_own_children(gpu_check):
    code = "import subprocess; child = subprocess.Popen(['sleep', '60']); print(child.pid, flush=True); child.wait()"
    children = []
    with pytest.raises(RuntimeError, match="ran out of time"):
        gpu_check.timing.measure(
            [sys.executable, "-c", code],
            deadline=time.monotonic() + 3,
            on_line=lambda line: children.append(psutil.Process(int(line))),  # which raises unless it still runs
        )
    (child,) = children
    assert not psutil.wait_procs([child], 2)[1] or child.status() == psutil.STATUS_ZOMBIE


def test_a_missing_peer_costs_none_of_our_own_rates(gpu_check, monkeypatch, capsys):
    monkeypatch.setattr(gpu_check.timing, "run_rltrain", lambda *arguments, deadline: {"rate": 1234})
    assert list(gpu_check.time_cases(torch.device("cpu"), "./no-python", time.monotonic() + 60)) == [True] * 8
    output = capsys.readouterr().out
    assert output.count("1,234 steps/s") == 8 and output.count("absent") == 4
