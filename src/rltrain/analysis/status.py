"""Where a run stands now, from its summary and its lock."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rltrain.analysis.runs import Run
from rltrain.config.changes import describe_changes
from rltrain.runs.folder import RunFolder
from rltrain.system.terminal import duration

# A run rewrites its summary twice a second, except while it compiles, evaluates or saves.
SILENT_SECONDS = 600


@dataclass(frozen=True)
class Status:
    path: Path
    state: str
    steps: int
    total_steps: int
    score: float | None
    metric: str  # empty for the evaluation's return
    seconds: float | None
    seconds_left: float | None
    note: str


def status_of(run: Run) -> Status:
    summary = run.summary
    state, note = _state(run)
    if changes := describe_changes(summary.get("changes", [])):
        note = "; ".join(filter(None, [note, changes]))
    score = _number(summary.get("score"))
    metric = "" if summary.get("metric", "return") == "return" else str(summary["metric"])
    if score is None:  # before its first evaluation
        score = _number(summary.get("episode_return"))
        metric = "in training"
    steps = int(_number(summary.get("steps")) or 0)
    total_steps = int(_number(run.settings.get("total_steps")) or 0)
    left = _seconds_left(summary, total_steps - steps) if state in ("running", "stopped", "died") else None
    return Status(run.path, state, steps, total_steps, score, metric, _number(summary.get("seconds")), left, note)


def _state(run: Run) -> tuple[str, str]:
    """And what to add to it."""
    folder = RunFolder(run.path)
    is_alive = folder.is_locked()
    written = folder.read_summary().get("status")  # only now, since a run that ends writes it before it unlocks
    if is_alive and written != "running":
        return "starting", ""
    if written == "running":
        quiet = max(0, time.time() - folder.summary_file.stat().st_mtime)
        if not is_alive:
            return "died", f"killed or crashed {duration(quiet)} ago, with no word"
        return ("silent", f"alive, but no update for {duration(quiet)}") if quiet > SILENT_SECONDS else ("running", "")
    if written is None and run.settings and folder.log_file.exists() and not folder.summary_file.exists():
        return "died", "killed or crashed as it began, with no word"
    if written == "stopped" and not run.summary.get("steps") and "seconds" not in run.summary:
        return "not started", ""
    return run.status, run.note if run.status in ("failed", "unreadable") else ""


def _seconds_left(summary: dict[str, Any], steps_left: int) -> float | None:
    """At its recent pace, or else its mean one."""
    rate = _number(summary.get("steps_per_second"))
    return _number(summary.get("seconds_left")) or (max(0, steps_left) / rate if rate else None)


def _number(value: Any) -> float | None:
    return value if isinstance(value, int | float) else None
