"""Finds the cores and memory that this process may use, within any limit of a container, a scheduler or a shell."""

import ctypes
import math
import os
import platform
import resource
import subprocess
import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
DEVICES = Path("/sys/devices")
# A core with less than this share of the fastest one's capacity is an efficiency core.
PERFORMANCE_SHARE = 0.8


def _read_cgroup(name: str, controller: str = "") -> list[str]:
    """Read a control file in this process's cgroup and in its ancestors. `controller` is only for cgroup v1."""
    files = []
    try:
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                cgroup = Path(path.lstrip("/"))
                files += [CGROUP_ROOT / controller / folder / name for folder in (cgroup, *cgroup.parents)]
        return [file.read_text().strip() for file in files if file.is_file()]
    except OSError:
        return []


def _performance_cores() -> int:
    """Count the cores that this process may run on, without the efficiency cores unless it has no others."""
    if sys.platform == "darwin":
        answer = subprocess.run(["/usr/sbin/sysctl", "-n", "hw.perflevel0.logicalcpu"], capture_output=True).stdout
        return int(answer) if answer.strip().isdigit() else os.cpu_count() or 1
    cores = set(os.sched_getaffinity(0))
    if (atoms := DEVICES / "cpu_atom/cpus").is_file():  # Intel lists its efficiency cores, as in "16-23,30"
        spans = [span.split("-") for span in atoms.read_text().replace(",", " ").split()]
        return len(cores - {core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)} or cores)
    files = [DEVICES / f"system/cpu/cpu{core}/cpu_capacity" for core in cores]
    capacities = [int(file.read_text()) for file in files if file.is_file()]
    least = PERFORMANCE_SHARE * max(capacities, default=0)
    return len(cores) - sum(capacity < least for capacity in capacities)


def allowed_cores() -> int:
    """Return how many threads to run. Work is split evenly, so all would wait for a thread on an efficiency core."""
    shares = [
        *(text.split() for text in _read_cgroup("cpu.max")),
        *zip(_read_cgroup("cpu.cfs_quota_us", "cpu"), _read_cgroup("cpu.cfs_period_us", "cpu")),
    ]
    quotas = [math.ceil(int(quota) / int(period)) for quota, period in shares if quota not in ("max", "-1")]
    return min([_performance_cores(), *quotas])


def allowed_memory() -> int:
    """Return the bytes of RAM that this process may use. Under `ulimit -v`, that is what can still be mapped."""
    cgroups = _read_cgroup("memory.max") + _read_cgroup("memory.limit_in_bytes", "memory")
    limits = [int(limit) for limit in cgroups if limit != "max"]
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space != resource.RLIM_INFINITY:
        limits.append(max(0, address_space - psutil.Process().memory_info().vms))
    return min([psutil.virtual_memory().total, *limits])


def keep_freed_memory() -> None:
    """Make glibc keep up to 256 MB of freed memory. Otherwise every large batch would page-fault again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-1, 256 * 2**20)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-3, 32 * 2**20)  # M_MMAP_THRESHOLD


def _cpuinfo_field(*headings: str) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(headings)), "")


def processor_name() -> str:
    return _cpuinfo_field("model name") or platform.processor() or platform.machine()


def processor_features() -> str:
    return _cpuinfo_field("flags", "Features")


@cache
def installed_version(package: str) -> str:
    """Return a package's version. It is cached, so that an upgrade during the run does not change the answer."""
    return version(package)
