"""Lets threads spin while the cores are this run's, and stops them while other processes need the cores.

An idle OpenMP thread spins before it sleeps. When two runs share cores, each spins while the thread that it waits for
cannot run, and both take over ten times as long. libgomp reads GOMP_SPINCOUNT only when it is loaded. However, while
there are more OpenMP threads than CPUs, it spins only 100 times. So this module keeps an extra team of sleeping OpenMP
threads for as long as the cores are shared.
"""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

TASKS = Path("/proc/self/task")
POLL_SECONDS = 0.25
# The cores count as shared while this process's threads wait for one for more than this share of the time.
WAITING_SHARE = 0.1
# They count as shared for this long afterwards, since another run may only have paused to evaluate or to save.
CALM_SECONDS = 3.0
# That time doubles, up to this, whenever spinning again turns out to have been a mistake.
LONGEST_CALM_SECONDS = 60.0
# A small product has too few rows to share among more threads.
MOST_SPARE_THREADS = 2


class ProductThreads:
    """The threads of linked matrix products. Their results do not depend on these, so timing may decide them.

    A small network runs torch on one thread. Its products still gain from spare cores, but only while threads spin.
    """

    spare = 1
    in_parallel = torch.tensor(True, device="cpu")  # linked code reads this on every call

    @classmethod
    def count(cls) -> int:
        return max(cls.spare, torch.get_num_threads())


@contextmanager
def sharing_cores(threads: int) -> Iterator[None]:
    """Let products use `threads`, and limit spinning while the cores are shared. That needs libgomp, as on Linux."""
    if threads == 1 or (openmp := _loaded_libgomp()) is None:
        yield
        return
    done = threading.Event()
    watcher = threading.Thread(target=_watch, args=(openmp, done, torch.get_num_threads() > 1), daemon=True)
    ProductThreads.spare = min(threads, MOST_SPARE_THREADS)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        ProductThreads.spare = 1


def _loaded_libgomp() -> Any:
    """Return torch's libgomp, or None. It is found through torch's library, since other packages bundle copies."""
    with suppress(OSError):
        library = ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOLOAD)
        if hasattr(library, "GOMP_parallel"):
            return library
    return None


def _watch(openmp: Any, done: threading.Event, has_large_products: bool) -> None:
    calm_seconds = CALM_SECONDS
    while not done.is_set():
        if not _cores_are_shared(done, POLL_SECONDS):
            calm_seconds = CALM_SECONDS
            continue
        ProductThreads.in_parallel.numpy()[()] = has_large_products
        with sleeping_team(openmp):
            while not done.is_set() and _cores_are_shared(done, calm_seconds):
                pass
        ProductThreads.in_parallel.numpy()[()] = True
        calm_seconds = min(2 * calm_seconds, LONGEST_CALM_SECONDS)


def _cores_are_shared(done: threading.Event, seconds: float) -> bool:
    """Measure for `seconds` whether threads wait for a core. Without kernel statistics, assume that they do."""
    start = time.monotonic()
    before = _seconds_waited()
    if done.wait(seconds):
        return False
    waited = sum(total - before.get(thread, 0) for thread, total in _seconds_waited().items())
    return not before or waited > WAITING_SHARE * (time.monotonic() - start)


def _seconds_waited() -> dict[str, float]:
    """Return how long each thread has been ready to run without getting a core."""
    waited = {}
    for thread in os.listdir(TASKS) if TASKS.is_dir() else ():
        with suppress(OSError):
            waited[thread] = int((TASKS / thread / "schedstat").read_bytes().split()[1]) / 1e9
    waited.pop(str(threading.get_native_id()), None)  # the watcher waits for torch's own threads
    return waited


@contextmanager
def sleeping_team(openmp: Any) -> Iterator[None]:
    """Keep more sleeping OpenMP threads than there are CPUs. They are separate from torch's, so no result changes."""
    release = threading.Event()

    def hold() -> None:  # a team lasts as long as the thread that started it
        harmless = ctypes.cast(openmp.omp_get_thread_num, ctypes.c_void_p)
        openmp.GOMP_parallel(harmless, None, openmp.omp_get_num_procs() + 1, 0)
        release.wait()

    holder = threading.Thread(target=hold, daemon=True)
    holder.start()
    try:
        yield
    finally:
        release.set()
        holder.join()
