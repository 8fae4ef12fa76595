"""A sweep's jobs, and the folders that they belong in."""

import itertools
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rltrain.config.request import Request, continue_with, differences, has_finished, is_left_open, may_change
from rltrain.config.stored import read_settings, write_settings
from rltrain.errors import InputError
from rltrain.runs.folder import RunFolder, safe_name
from rltrain.runs.metrics import rows_with

# Compared even when nobody typed them.
_ALWAYS = frozenset({"seed", "algo.name", "env.id"})


@dataclass
class Job:
    overrides: list[str]
    request: Request
    varied: dict[str, str]  # what tells it from the sweep's other jobs, as typed
    folder: RunFolder

    @property
    def name(self) -> str:
        return self.folder.path.name

    def prepare_folder(self) -> None:
        """Store the settings before the job starts, so that it is found again whatever happens to it."""
        if not self.folder.holds_run():
            self.folder.path.mkdir(parents=True, exist_ok=True)
            write_settings(self.folder, self.request.settings)
        if not self.folder.read_summary():
            self.folder.write_summary({"status": "stopped", "steps": 0, "typed_keys": sorted(self.request.typed)})

    def has_begun(self) -> bool:
        return any(self.folder.checkpoints.glob("step_*.safetensors"))

    def scores(self) -> list[tuple[int, float]]:
        """Each one that it has logged, with its step. They may be by another metric than it was trained for."""
        tag = self.request.settings.score_tag
        return [(row["step"], row[tag]) for row in rows_with(self.folder.metrics_file, tag)]

    def last_score(self) -> float | None:
        return scores[-1][1] if (scores := self.scores()) else None

    def final_score(self) -> float | None:
        """None unless it finished with a score. An earlier evaluation does not stand in for a final one without it."""
        if not self.is_finished() or not (scores := self.scores()):
            return None
        step, score = scores[-1]
        is_stale = self.request.settings.eval.episodes and step < self.folder.read_summary()["steps"]
        return None if is_stale else score

    def has_failed(self) -> bool:
        """Whether it crashed, was killed, or finished without a score."""
        if self.is_finished():
            return self.final_score() is None
        is_alive = self.folder.is_locked()
        status = self.folder.read_summary().get("status")
        return status == "failed" or (status == "running" and not is_alive)

    def is_finished(self) -> bool:
        summary = self.folder.read_summary()
        if summary.get("status") != "finished":
            return False
        return has_finished(continue_with(read_settings(self.folder), self.request), summary)


def describe(varied: dict[str, str]) -> str:
    return " ".join(shlex.quote(f"{key}={value}") for key, value in varied.items())


class Folders:
    """Matches jobs to the runs already in a sweep's folder by their stored settings, never by name or position."""

    def __init__(self, root: Path) -> None:
        if RunFolder(root).holds_run():
            raise InputError(f"{root} is a single run's folder. Give the sweep another run_dir.")
        self.root = root
        self.unclaimed: dict[int, list[tuple[RunFolder, dict[str, Any], frozenset[str]]]] = {}
        self.names: set[str] = set()
        for path in sorted(root.iterdir()) if root.is_dir() else []:
            self.names.add(path.name.lower())
            # A run that a resume has changed no longer stands for any one setting.
            if (folder := RunFolder(path)).holds_run() and not folder.read_summary().get("changes"):
                values = read_settings(folder).model_dump()
                typed = folder.read_summary().get("typed_keys", ["network.name"])
                self.unclaimed.setdefault(values["seed"], []).append((folder, values, frozenset(typed)))

    def claim(self, request: Request, varied: dict[str, str], name: str | None = None) -> RunFolder:
        asked = request.settings.model_dump()
        candidates = self.unclaimed.get(request.settings.seed, [])
        matches = []
        for index, (folder, stored, typed) in enumerate(candidates):
            keys = [key for key in request.typed | typed | _ALWAYS if key in varied or not may_change(key)]
            found = differences(keys, asked, stored)
            is_same = all(is_left_open(key, value) and key not in typed for key, (value, _) in found.items())
            if is_same and name in (None, folder.path.name):
                matches.append((len(differences(request.typed, asked, stored)), index))
        if matches:  # the closest: a run that has this budget already, not another that could be extended to it
            return candidates.pop(min(matches)[1])[0]
        return RunFolder(self.root / self._free_name(name or _short_name(varied)))

    def _free_name(self, stem: str) -> str:
        numbered = (f"{stem}_{number}" for number in itertools.count(2))
        name = next(name for name in itertools.chain([stem], numbered) if name.lower() not in self.names)
        self.names.add(name.lower())
        return name


def _short_name(varied: dict[str, str]) -> str:
    """As in ppo_lr-0.001_seed-2."""
    parts = []
    for key, value in varied.items():
        is_choice = key in ("algo", "env", "network", "experiment")
        parts.append(
            safe_name(value, 24) if is_choice else f"{safe_name(key.split('.')[-1], 24)}-{safe_name(value, 24)}"
        )
    return "_".join(parts)[:100].strip("-.") or "run"
