"""Tunes a process that rltrain's command started. A user's script that calls rltrain keeps its own settings."""

import atexit
import gc
import os
import sys

# Allocations between garbage collections. At Python's default of 700, collections slow the import of torch.
GARBAGE_THRESHOLD = 100_000
# How many times an idle OpenMP thread spins before it sleeps. At libgomp's default of 300,000, two runs that share
# cores spin while waiting for threads that cannot run, and take over ten times as long.
SPIN_COUNT = 20_000


def configure_process() -> None:
    """Apply the settings. Call it before importing torch, which is when OpenMP reads them."""
    gc.set_threshold(GARBAGE_THRESHOLD)
    atexit.register(_collect_once)
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPIN_COUNT))


def _collect_once() -> None:
    """Collect once, so that C libraries report no leaked envs, and skip Python's slow collections at exit."""
    gc.collect()
    if "triton" not in sys.modules:  # Triton reports leaks unless Python's last collections run
        gc.freeze()
