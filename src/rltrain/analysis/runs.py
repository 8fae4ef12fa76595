"""Finds runs, and groups those that differ only in their seed."""

import json
import os
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.analysis import statistics
from rltrain.config.keys import flatten
from rltrain.config.request import is_left_open
from rltrain.config.settings import TRAINING_SCORE
from rltrain.errors import InputError, suggest
from rltrain.runs.folder import RunFolder
from rltrain.runs.metrics import read_rows, rows_with

# These do not change what is learned or how it is scored, unless a user set out to compare them.
_INCIDENTAL = (
    "device",
    "compile",
    "cuda_graphs",
    "threads",
    "env.backend",
    "env.timeout_seconds",
    "eval.every",
    "eval.video",
)
_NEVER_COMPARED = ("seed", "run_dir", "jobs", "max_minutes", "stop_at_step", "checkpoint.", "log.", "search.")
_LEADING = ("algo.name", "network.name", "env.id")


@dataclass
class Run:
    path: Path
    status: str
    note: str = ""  # why it is not averaged in
    settings: dict[str, Any] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    source: int = 0  # which of the given folders it was found in
    label: str = ""  # the user's name for that folder
    tag: str | None = None  # what it is compared by, if that is not its own score
    group: str = ""

    @property
    def metric(self) -> str:
        """What it is scored by, in words."""
        own = f"{'eval' if self.settings.get('eval.episodes') else 'training'} {self.settings.get('eval.metric')}"
        return self.tag or own

    @property
    def score(self) -> Any:
        if self.tag is None:
            return self.summary.get("score")
        return float(self.history[-1, 2]) if len(self.history) else None

    @cached_property
    def history(self) -> np.ndarray:
        """[rows, (step, seconds, score)]"""
        tag = self.tag or (f"eval/{self.settings['eval.metric']}" if self.settings["eval.episodes"] else TRAINING_SCORE)
        rows = rows_with(RunFolder(self.path).metrics_file, tag)
        history = np.array([[row["step"], row.get("time/seconds", 0), row[tag]] for row in rows], float).reshape(-1, 3)
        history[:, 1] = np.maximum.accumulate(history[:, 1])  # a row of a callback's own has no time
        return history


@dataclass
class Group:
    env: str
    metric: str
    label: str
    members: list[Run]

    @property
    def counted(self) -> list[Run]:
        return [run for run in self.members if not run.note]

    @property
    def row(self) -> dict[str, Any]:
        return {"env": self.env, "metric": self.metric, "settings": self.label} | self._results

    @cached_property
    def _results(self) -> dict[str, Any]:
        row: dict[str, Any] = {"runs": len(self.counted), "left_out": len(self.members) - len(self.counted)}
        if not self.counted:
            return row
        returns = np.array([run.score for run in self.counted], float)
        for name, statistic in (("mean", statistics.mean), ("iqm", statistics.interquartile_mean)):
            low, high = statistics.bootstrap_interval(returns, statistic).tolist()
            row |= {name: float(statistic(returns)), f"{name}_low": low, f"{name}_high": high}
        row["std"] = statistics.standard_deviation(returns)
        return row | {key: float(np.mean([run.summary[key] for run in self.counted])) for key in ("steps", "seconds")}


def find_runs(folders: list[str]) -> list[Run]:
    found: dict[Path, int] = {}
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
                found[Path(parent)] = source
                children[:] = [
                    child for child in children if child not in ("checkpoints", "videos", "eval", "trackers")
                ]
    if not found:
        raise InputError(f"there are no runs in {', '.join(folders)}.")
    return [replace(_read(path), source=found[path]) for path in sorted(found)]


def compare_by(runs: list[Run], metric: str) -> None:
    """Score them by the last value of a logged tag. A name that none has is tried as an evaluation's."""
    files = [RunFolder(run.path).metrics_file for run in runs]
    tag = next((tag for tag in (metric, f"eval/{metric}") if any(rows_with(file, tag) for file in files)), None)
    if tag is None:
        known = {tag for file in files for row in read_rows(file) for tag in row} - {"step"}
        hint = suggest(metric, known, advice=f"They have: {', '.join(sorted(known))}.")
        raise InputError(f"none of these runs has logged {metric}. {hint}")
    for run in runs:
        run.tag = tag
        if run.status == "finished":
            run.note = "" if len(run.history) else f"it has no {tag}"


def _read(path: Path) -> Run:
    folder = RunFolder(path)
    try:
        settings = flatten(folder.read_config())
    except InputError as error:
        return Run(path, "unreadable", str(error))
    if ":" in str(settings.get("algo.kind")):  # a user's own class goes by its name
        settings["algo.name"] = settings["algo.kind"].rpartition(":")[2]
    summary = folder.read_summary()
    if not summary:
        return Run(path, "unreadable", "summary.json is missing or damaged", settings)
    if given := summary.get("python_callbacks"):
        settings["python_callbacks"] = given
    status = folder.status()
    note = ""
    if status == "failed":
        note = (str(summary.get("error") or "").strip() or "failed").splitlines()[-1]
    elif status != "finished":
        note = "not finished"
    elif "metric" in summary and summary["score"] is None:
        note = f"it has no {summary['metric']}"
    elif not all(isinstance(summary.get(key), int | float) for key in ("score", "steps", "seconds")):
        status = "unreadable"
        note = "summary.json has no result"
    return Run(path, status, note, settings, summary)


def group_runs(runs: list[Run], goal: str | None = None) -> list[Group]:
    """Groups, by env and metric, and then best first. Each is named by the few settings that tell it from the rest."""
    by_env: dict[tuple[str, str], list[Run]] = {}
    for run in runs:
        if run.settings:
            by_env.setdefault((str(run.settings.get("env.name")), run.metric), []).append(run)
    groups = []
    for (env, metric), members in sorted(by_env.items()):
        for label in {run.label for run in members}:
            _name_groups([run for run in members if run.label == label], label)
        by_label = dict[str, list[Run]]()
        for run in members:
            by_label.setdefault(run.group, []).append(run)
        found = [Group(env, metric, label, _without_repeats(same)) for label, same in by_label.items()]
        sign = -1 if (goal or _goal_of(members[0])) == "max" else 1
        groups += sorted(found, key=lambda group: (not group.counted, sign * group.row.get("mean", 0)))
    return groups


def _goal_of(run: Run) -> str | None:
    if run.tag in (None, f"eval/{run.settings.get('eval.metric')}"):
        return run.settings.get("eval.goal")
    return "min" if str(run.tag).startswith(("loss/", "time/")) and run.tag != "time/steps_per_second" else "max"


def _name_groups(runs: list[Run], label: str) -> None:
    keys = _telling_keys(runs)
    if label and len({run.settings.get("algo.name") for run in runs}) == 1:
        keys.remove("algo.name")
    for run in runs:
        named = [f"{key.removesuffix('.name')}={_text(run.settings.get(key))}" for key in keys if key in run.settings]
        run.group = f"{label} {' '.join(named).removeprefix('algo=')}".strip()


def rename_groups(groups: list[Group], names: dict[str, str]) -> None:
    """Each key is a word of a group's name, and the longest that fits wins. Groups stay apart."""
    patterns = {word: re.compile(rf"(?<![\w.]){re.escape(word)}(?![\w.])") for word in sorted(names, key=len)[::-1]}
    if unused := [word for word in names if not any(patterns[word].search(group.label) for group in groups)]:
        known = "; ".join(dict.fromkeys(group.label for group in groups))
        raise InputError(f"labels has {unused[0]}, which is no word of any group's name. They are: {known}.")
    words = [next((word for word, each in patterns.items() if each.search(group.label)), None) for group in groups]
    uses = Counter((group.env, group.metric, names[word]) for group, word in zip(groups, words) if word)
    for group, word in zip(groups, words):
        if word:
            is_shared = uses[group.env, group.metric, names[word]] > 1
            group.label = f"{names[word]} ({group.label})" if is_shared else names[word]
            for run in group.members:
                run.group = group.label


def _telling_keys(runs: list[Run]) -> list[str]:
    """Another algorithm or preset changes many values at once; a key is kept only if it splits the runs further."""
    typed = {key for run in runs for key in run.summary.get("typed_keys", [])}
    every = {key for run in runs for key in run.settings if not key.startswith(_NEVER_COMPARED)}
    every -= {key for key in _INCIDENTAL if not _is_compared_on_purpose(key, runs)}
    keys = ["algo.name"]
    labels = [_text(run.settings.get("algo.name")) for run in runs]
    for key in sorted(every, key=lambda key: (key not in _LEADING, key not in typed, key != "preset", key)):
        values: dict[str, set[str]] = {}
        for label, run in zip(labels, runs):
            # A job that never started has not settled its open values, which is no difference.
            if run.summary.get("steps") or not is_left_open(key, run.settings.get(key)):
                values.setdefault(label, set()).add(_text(run.settings.get(key)))
        if any(len(found) > 1 for found in values.values()):
            keys.append(key)
            labels = [f"{label} {_text(run.settings.get(key))}" for label, run in zip(labels, runs)]
    return keys


def _is_compared_on_purpose(key: str, runs: list[Run]) -> bool:
    """True if the same seed was run with different typed values of `key`."""
    values: dict[Any, set[str]] = {}
    for run in runs:
        if key in run.summary.get("typed_keys", []):
            same_otherwise = (run.settings.get("seed"), run.settings.get("algo.name"))
            values.setdefault(same_otherwise, set()).add(_text(run.settings.get(key)))
    return any(len(found) > 1 for found in values.values())


def _without_repeats(runs: list[Run]) -> list[Run]:
    """A seed that was run twice is one sample, not two."""
    first: dict[Any, Run] = {}
    for run in runs:
        if not run.note and (earlier := first.setdefault(run.settings.get("seed"), run)) is not run:
            run.note = f"repeats the seed of {earlier.path}"
    return runs


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
