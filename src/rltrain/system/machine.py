"""What this process may use: cores and memory, within any container or scheduler limit."""

import ctypes
import math
import os
import platform
from pathlib import Path

import psutil


def _read_cgroup(name: str) -> list[list[str]]:
    """The words of a control file in this process's cgroup and in each one above it."""
    root = Path("/sys/fs/cgroup")
    try:
        own = Path(Path("/proc/self/cgroup").read_text().splitlines()[-1].split(":", 2)[2].lstrip("/"))
        files = [root / folder / name for folder in (own, *own.parents)]
        return [file.read_text().split() for file in files if file.is_file()]
    except (OSError, IndexError):
        return []


def allowed_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [math.ceil(int(quota) / int(period)) for quota, period in _read_cgroup("cpu.max") if quota != "max"]
    return min([cores, *quotas])


def allowed_memory() -> int:
    """Bytes of main memory."""
    limits = _read_cgroup("memory.max") + _read_cgroup("memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *(int(limit) for (limit,) in limits if limit != "max")])


def keep_freed_memory() -> None:
    """glibc returns large blocks at once, so every batch of images would be paged in anew. Keep up to 256 MB."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold = -1
        mmap_threshold = -3
        ctypes.CDLL(None).mallopt(trim_threshold, 256 * 2**20)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 * 2**20)


def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
