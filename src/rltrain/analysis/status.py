"""Finds the present state of a run, from its summary and its lock."""

import time

from rltrain.analysis.runs import StoredRun
from rltrain.runs.folder import RunFolder
from rltrain.system.terminal import duration

# A run rewrites its summary twice a second, except while it compiles, evaluates or saves.
SILENT_SECONDS = 600


def state_of(run: StoredRun) -> tuple[str, str]:
    """Return the run's state, and a note that explains it or is empty."""
    folder = RunFolder(run.path)
    is_alive = folder.is_locked()
    status = folder.read_summary().get("status")  # read after the lock, since a run writes it before it unlocks
    if is_alive and status != "running":
        return "starting", ""
    if status == "running":
        age = max(0, time.time() - folder.summary_file.stat().st_mtime)
        if not is_alive:
            return "died", f"killed or crashed {duration(age)} ago"
        if age > SILENT_SECONDS:
            return "silent", f"alive, but no update for {duration(age)}"
        return "running", ""
    if status is None and run.settings and folder.log_file.exists() and not folder.summary_file.exists():
        return "died", "killed or crashed while starting"
    if status == "stopped" and not run.summary.get("steps") and "seconds" not in run.summary:
        return "not started", ""
    return run.status, run.note if run.status in ("failed", "unreadable") else ""
