"""Tunes a process that rltrain's command started. A user's script that calls rltrain keeps its own settings."""

import atexit
import gc
import sys

# Allocations between garbage collections. At Python's default of 700, collections slow the import of torch.
GARBAGE_THRESHOLD = 100_000


def configure_process() -> None:
    """Apply the settings. Call it before importing torch, whose import they speed up."""
    gc.set_threshold(GARBAGE_THRESHOLD)
    atexit.register(_collect_once)


def _collect_once() -> None:
    """Collect once, so that C libraries report no leaked envs, and skip Python's slow collections at exit."""
    gc.collect()
    if "triton" not in sys.modules:  # Triton reports leaks unless Python's last collections run
        gc.freeze()
