"""Finds runs, and reads how each one ended."""

import math
import os
import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.config.changes import Change
from rltrain.config.keys import flatten
from rltrain.config.settings import TRAINING_SCORE
from rltrain.errors import InputError
from rltrain.runs.evaluations import StoredEvaluation
from rltrain.runs.folder import RunFolder
from rltrain.runs.limits import costs_in, violation
from rltrain.runs.metrics import read_rows, rows_with
from rltrain.system.terminal import duration

# A run rewrites its summary twice a second, except while it compiles, evaluates or saves.
SILENT_SECONDS = 600
_RUN_SUBFOLDERS = ("checkpoints", "videos", "eval", "trackers")


@dataclass
class StoredRun:
    path: Path
    status: str
    note: str = ""  # why the run has no score or is left out
    settings: dict[str, Any] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    is_alive: bool = False  # whether a process holds its lock
    source: int = 0  # the index of the given folder in which it was found
    label: str = ""  # the user's name for that folder
    tag: str | None = None  # the logged tag to compare it by, in place of its own score
    evaluation_name: str = ""  # the stored evaluation to take that tag from, in place of the log
    evaluation: StoredEvaluation | None = None
    group: str = ""
    changes: list[Change] = field(default_factory=list)  # by resumes, of the settings that its group's name may show
    final_settings: dict[str, Any] = field(default_factory=dict)  # grouping rewinds `settings` to the first ones
    has_failed: bool = False  # it ended without a score, which a paused or running run has not
    counted_as: float | None = None  # the score that stands for it in its group's statistics
    limits: dict[str, float] = field(default_factory=dict)  # its own, and those of the runs that it is compared with

    @property
    def metric(self) -> str:
        """Name the quantity that the run is scored by."""
        if self.evaluation_name:
            return f"{self.evaluation_name} {self.measure}"
        default = f"{'eval' if self.settings.get('eval.episodes') else 'training'} {self.settings.get('eval.metric')}"
        return self.tag or default

    @property
    def scored_tag(self) -> str:
        own = f"eval/{self.settings.get('eval.metric')}" if self.settings.get("eval.episodes") else TRAINING_SCORE
        return self.tag or own

    @property
    def measure(self) -> str | None:
        """Return what evaluation measures to give the score, such as "return", or None if training gives it."""
        section, _, measure = self.scored_tag.partition("/")
        return measure if section == "eval" else None

    @property
    def steps(self) -> Any:
        """Return how many steps the policy that is scored had trained for."""
        return self.evaluation.step if self.evaluation else self.summary.get("steps")

    @property
    def is_offline(self) -> bool:
        """Return whether its steps are gradient steps. The summaries of releases 0.1 and 0.2 do not say."""
        return self.summary.get("offline", self.settings.get("algo.kind") in ("bc", "iql"))

    @property
    def score(self) -> Any:
        if self.evaluation:
            return _mean(self.evaluation.episodes.get(str(self.measure), []))
        return self.summary.get("score") if self.tag is None else self.last_logged_score

    @property
    def own_limits(self) -> dict[str, float]:
        settings = (self.final_settings or self.settings).items()
        return {key.removeprefix("constraints."): limit for key, limit in settings if key.startswith("constraints.")}

    @cached_property
    def costs(self) -> dict[str, float]:
        """Return those of the costs in `limits` that were measured with its score."""
        settings = self.final_settings
        if self.evaluation:
            means = {name: _mean(self.evaluation.episodes.get(f"info/{name}", [])) for name in self.limits}
        else:
            rows = rows_with(RunFolder(self.path).metrics_file, "eval/return") if self.limits else []
            means = {**costs_in(rows[-1] if rows else {}, self.limits), **self.summary.get("costs", {})}
        listed = settings.get("log.info") or ()  # such an entry is logged with its last value, and not its sum
        summed = [name for name in means if settings.get(f"log.info.{name}", "sum") == "sum" and name not in listed]
        return {name: mean for name, mean in means.items() if mean is not None and name in (*self.own_limits, *summed)}

    @property
    def violation(self) -> float:
        return violation(self.costs, self.limits)

    @property
    def last_logged_score(self) -> float | None:
        return float(self.history[-1, 2]) if len(self.history) else None

    @cached_property
    def history(self) -> np.ndarray:
        """Return the logged scores, as an array of rows (step, seconds, score)."""
        tag = self.scored_tag
        rows = [] if self.evaluation_name else rows_with(RunFolder(self.path).metrics_file, tag)
        history = np.array([[row["step"], row.get("time/seconds", 0), row[tag]] for row in rows], float).reshape(-1, 3)
        history[:, 1] = np.maximum.accumulate(history[:, 1])  # a row that a callback logged has no time
        return history

    @cached_property
    def baseline_measures(self) -> dict[str, dict[str, float]]:
        """Return the mean of each measure of each baseline that played beside the run, by its name."""
        measures: dict[str, dict[str, float]] = {}
        if self.evaluation:
            for name, columns in self.evaluation.baselines.items():
                measures[name] = {key: mean for key, column in columns.items() if (mean := _mean(column)) is not None}
            return measures
        rows = read_rows(RunFolder(self.path).metrics_file, b'"baseline/')
        for row in (row for row in rows if row["step"] >= self.summary.get("scored_since", 0)):
            for parts, value in ((tag.split("/", 2), value) for tag, value in row.items()):
                if parts[0] == "baseline" and len(parts) == 3:
                    measures.setdefault(parts[1], {})[parts[2]] = value
        return measures

    @property
    def baselines(self) -> dict[str, float]:
        """Return the score of each baseline, by its name."""
        return {name: means[self.measure] for name, means in self.baseline_measures.items() if self.measure in means}


def _mean(column: list[float | None]) -> float | None:
    """Return the mean over the episodes that have a value, or None if there is no finite one."""
    values = [value for value in column if value is not None]
    mean = float(np.mean(values)) if values else math.nan
    return mean if math.isfinite(mean) else None


def find_runs(folders: list[str]) -> list[StoredRun]:
    sources: dict[Path, int] = {}
    visited: set[Path] = set()
    for source, folder in enumerate(folders):
        if not Path(folder).expanduser().is_dir():
            raise InputError(f"{folder} is not a folder.")
        for parent, children, files in os.walk(Path(folder).expanduser(), followlinks=True):
            if (real := Path(parent).resolve()) in visited:
                children.clear()
                continue
            visited.add(real)
            if {"summary.json", "metrics.jsonl"} & set(files) or {"config.yaml", "train.log"} <= set(files):
                sources[Path(parent)] = source
                children[:] = [child for child in children if child not in _RUN_SUBFOLDERS]
    if not sources:
        raise InputError(f"there are no runs in {', '.join(folders)}.")
    return [replace(_read(path), source=sources[path]) for path in sorted(sources)]


def _read(path: Path) -> StoredRun:
    folder = RunFolder(path)
    is_alive = folder.is_locked()
    summary = folder.read_summary()  # read after the lock, since a run writes it before it unlocks
    try:
        settings = flatten(folder.read_config())
    except InputError as error:
        return StoredRun(path, "unreadable", str(error), is_alive=is_alive)
    if ":" in str(settings.get("algo.kind")):  # a user's own class goes by its name
        settings["algo.name"] = settings["algo.kind"].rpartition(":")[2]
    if not summary and is_alive:  # it has only just begun
        return StoredRun(path, "running", "not finished", settings, is_alive=True)
    if not summary:
        return StoredRun(path, "unreadable", "summary.json is missing or damaged", settings, has_failed=True)
    if callbacks := summary.get("python_callbacks"):
        settings["python_callbacks"] = callbacks
    status, failure = _ending(summary, is_alive)
    note = failure or ("" if status == "finished" else "not finished")
    return StoredRun(path, status, note, settings, summary, is_alive, has_failed=bool(failure))


def _ending(summary: dict[str, Any], is_alive: bool) -> tuple[str, str]:
    """Return the run's status, and how it failed, if it did."""
    status = summary.get("status", "stopped")
    if status == "failed":
        return status, (str(summary.get("error") or "").strip() or "failed").splitlines()[-1]
    if status == "running" and not is_alive:
        return "died", "killed or crashed"
    if status != "finished":
        return status, ""
    score = summary.get("score")
    if "metric" in summary and (score is None or (isinstance(score, float) and not math.isfinite(score))):
        return status, f"it has no {summary['metric']}"
    if not all(isinstance(summary.get(key), int | float) for key in ("score", "steps", "seconds")):
        return "unreadable", "summary.json has no result"
    return status, ""


def state_of(run: StoredRun) -> tuple[str, str]:
    """Return the run's state for `rltrain status`, and a note that explains it or is empty."""
    folder = RunFolder(run.path)
    status = run.summary.get("status")
    if run.is_alive and status != "running":
        return "starting", ""
    if status == "running":
        age = max(0, time.time() - folder.summary_file.stat().st_mtime)
        if not run.is_alive:
            return "died", f"killed or crashed {duration(age)} ago"
        if age > SILENT_SECONDS:
            return "silent", f"alive, but no update for {duration(age)}"
        return "running", ""
    if status is None and run.settings and folder.log_file.exists() and not folder.summary_file.exists():
        return "died", "killed or crashed while starting"
    if status == "stopped" and not run.summary.get("steps") and "seconds" not in run.summary:
        return "not started", ""
    return run.status, run.note if run.status in ("failed", "unreadable") else ""
