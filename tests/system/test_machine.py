"""The limits that a container, a scheduler or a shell sets."""

import os
import resource
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from rltrain.system import machine

GIB = 2**30
V1_UNLIMITED = 9223372036854771712
SLURM = "slurm/uid_1/job_7"

CGROUPS = {
    "v1, limited above the process's own group": (
        f"5:memory:/{SLURM}/step_0\n3:cpu,cpuacct:/{SLURM}\n1:name=systemd:/other\n0::/other",
        {
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            f"memory/{SLURM}/memory.limit_in_bytes": 2 * GIB,
            f"memory/{SLURM}/step_0/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/other/memory.limit_in_bytes": GIB,
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100_000,
            f"cpu/{SLURM}/cpu.cfs_quota_us": 50_000,
            f"cpu/{SLURM}/cpu.cfs_period_us": 50_000,
        },
        (1, 2),
    ),
    "v1 in a container, whose own group is mounted as the root": (
        "5:memory:/docker/abc\n3:cpuacct,cpu:/docker/abc",
        {"memory/memory.limit_in_bytes": 2 * GIB, "cpu/cpu.cfs_quota_us": 100_000, "cpu/cpu.cfs_period_us": 100_000},
        (1, 2),
    ),
    "v2": (
        "0::/a/b:c",
        {"a/memory.max": 3 * GIB, "a/b:c/memory.max": "max", "a/cpu.max": "max 100000", "a/b:c/cpu.max": "250 100"},
        (3, 3),
    ),
    "none": (None, {}, (8, 64)),
}


@pytest.fixture
def host(monkeypatch):
    """8 cores and 64 GiB."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB))
    monkeypatch.setattr(machine, "CGROUP_ROOT", Path("cgroup"))
    monkeypatch.setattr(machine, "OWN_CGROUPS", Path("own"))
    monkeypatch.setattr(machine, "DEVICES", Path("devices"))


@pytest.mark.parametrize(("own", "files", "expected"), CGROUPS.values(), ids=CGROUPS)
def test_cgroup_limits(own, files, expected, host):
    if own:
        Path("own").write_text(f"{own}\n")
    for name, content in files.items():
        Path("cgroup", name).parent.mkdir(parents=True, exist_ok=True)
        Path("cgroup", name).write_text(f"{content}\n")
    assert (machine.allowed_cores(), machine.allowed_memory() / GIB) == expected


def capacities(*values):
    return {f"system/cpu/cpu{core}/cpu_capacity": value for core, value in enumerate(values)}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu_atom/cpus": "2,5-11"}, 4),
        ({"cpu_atom/cpus": "0-7"}, 8),
        (capacities(718, 718, 997, 997, 731, 731, 731, 1024), 3),
        (capacities(*[400] * 8, 1024), 8),
    ],
    ids=["Intel", "Intel, with no others allowed", "ARM", "ARM, with no others allowed"],
)
def test_efficiency_cores_are_left_out(files, expected, host):
    for name, content in files.items():
        Path("devices", name).parent.mkdir(parents=True)
        Path("devices", name).write_text(f"{content}\n")
    assert machine.allowed_cores() == expected


@pytest.mark.parametrize(("answer", "expected"), [(b"6\n", 6), (b"", 10)], ids=["Apple silicon", "Intel"])
def test_a_mac_is_asked_for_its_performance_cores(answer, expected, host, monkeypatch):
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(os, "cpu_count", lambda: 10)
    monkeypatch.setattr(machine.subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=answer))
    assert machine.allowed_cores() == expected


def test_ulimit_leaves_what_is_not_mapped_yet(host):
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + GIB, before[1]))
    try:
        allowed = machine.allowed_memory()
        with pytest.raises(MemoryError):
            bytes(int(1.1 * allowed))
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert allowed == pytest.approx(GIB, rel=0.05)
