"""Settings for a process that is rltrain's own, as opposed to a user's script that calls it."""

import atexit
import gc
import os
import sys

# Allocations between collections. At Python's 700, much of importing torch goes on walking its objects.
GARBAGE_THRESHOLD = 100_000
# Turns that an idle OpenMP thread spins before it sleeps. At libgomp's 300,000, two runs that share their cores each
# spin while the thread that they wait for cannot run, and take over ten times as long.
SPIN_COUNT = 500


def configure_process() -> None:
    """Call it before torch is imported, which is when OpenMP reads its settings."""
    gc.set_threshold(GARBAGE_THRESHOLD)
    atexit.register(_collect_once)
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPIN_COUNT))


def _collect_once() -> None:
    """Spare Python its several collections at exit. One is needed, or C libraries report the envs as leaked."""
    gc.collect()
    if "triton" not in sys.modules:  # which reports as leaked what only Python's last collections free
        gc.freeze()
