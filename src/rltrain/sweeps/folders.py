"""Finds each job's folder: the one that the user asked for, or the run that an earlier command began for it."""

import itertools
import os
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from rltrain.config.request import Request, differences, is_left_open, may_change
from rltrain.config.stored import read_settings
from rltrain.errors import InputError
from rltrain.resume.variables import is_same_job
from rltrain.runs.folder import RunFolder, create_unique_folder, safe_name

# These keys are compared even if the user did not set them.
_ALWAYS_COMPARED = frozenset({"seed", "algo.name", "env.id"})


class Place(NamedTuple):
    """Where the user asked for a job to go, with its interpolations resolved."""

    base: str | None  # run_dir, or Hydra's key for it
    subdir: str | None  # hydra.sweep.subdir
    is_positional: bool = False  # whether the subdir follows the job's number or the time, which a rerun can change
    may_be_run: bool = True  # whether `base` can be the run's own folder. hydra.sweep.dir cannot


class _StoredRun:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.values = read_settings(folder).model_dump()
        self.summary = folder.read_summary()

    def belongs_to(self, request: Request, asked: dict[str, Any], varied: dict[str, str]) -> bool:
        explicit_keys = set(self.summary.get("typed_keys", ["network.name"]))
        keys = request.keys_to_compare(self.summary, explicit_keys | _ALWAYS_COMPARED)
        changes = differences([key for key in keys if key in varied or not may_change(key)], asked, self.values)
        is_same = all(is_left_open(key, value) and key not in explicit_keys for key, (value, _) in changes.items())
        return is_same and is_same_job(request.env_set, self.summary)


def check_distinct(places: list[Place]) -> None:
    counts = Counter((place.base, os.path.normpath(place.subdir)) for place in places if place.subdir is not None)
    if shared := [subdir for (_, subdir), count in counts.items() if count > 1]:
        raise InputError(
            f"hydra.sweep.subdir gives several jobs the folder {shared[0]}. "
            "Add what tells them apart, such as ${seed} or ${hydra.job.num}."
        )


class Folders:
    """Unless the user names a job's folder, it is matched to a run by its stored settings, never by its position."""

    def __init__(self, places: list[Place]) -> None:
        check_distinct(places)
        self.default = None if all(place.base for place in places) else create_unique_folder("sweep")
        self.sharers = Counter(self._base(place) for place in places)
        mixes_kinds = len({base.is_absolute() for base in self.sharers}) > 1
        self.root = Path(os.path.commonpath([base.absolute() if mixes_kinds else base for base in self.sharers]))
        self.unclaimed: dict[tuple[Path, int], dict[int, list[_StoredRun]]] = {}  # by base and depth, then by seed
        self.claimed: set[str] = set()
        for place in places:
            if not self._base_is_run(place) and RunFolder(base := self._base(place)).holds_run():
                raise InputError(f"{base} is a single run's folder. Give the sweep another run_dir.")

    def _base(self, place: Place) -> Path:
        return Path(os.path.normpath(os.path.expanduser(place.base or str(self.default))))

    def _base_is_run(self, place: Place) -> bool:
        """Return whether the base is the run's folder, as when run_dir holds every swept key."""
        if place.subdir is not None:
            return os.path.normpath(place.subdir) == "."
        base = self._base(place)
        is_alone = len(self.sharers) > 1 and self.sharers[base] == 1
        return bool(place.base) and place.may_be_run and is_alone and not any(base.glob("*/summary.json"))

    def claim(self, request: Request, varied: dict[str, str], place: Place, name: str | None = None) -> RunFolder:
        """Return the job's folder. If a search gives it a `name`, it continues no run of another name."""
        base = self._base(place)
        asked = request.settings.model_dump()
        if self._base_is_run(place) or (place.subdir is not None and not place.is_positional):
            folder = RunFolder(base / (place.subdir or ""))
            is_taken = folder.holds_run() and not _StoredRun(folder).belongs_to(request, asked, varied)
            if is_taken or any(folder.path.glob("*/summary.json")):
                raise InputError(f"{folder.path} holds a run with other settings. Choose another folder.")
            return folder

        wanted = base / (place.subdir or name or _short_name(varied))
        candidates = self._runs_in(base, len(Path(place.subdir or "name").parts)).get(request.settings.seed, [])
        matches = [run for run in candidates if run.belongs_to(request, asked, varied)]
        matches = [run for run in matches if place.subdir or name in (None, run.folder.path.name)]
        if not matches:
            return RunFolder(self._free_path(wanted))
        # Prefer a run that already has this budget to one that could be extended to it.
        closest = min(matches, key=lambda run: len(differences(request.explicit_keys, asked, run.values)))
        candidates.remove(closest)
        return closest.folder

    def _runs_in(self, base: Path, depth: int) -> dict[int, list[_StoredRun]]:
        if (base, depth) not in self.unclaimed:
            by_seed = self.unclaimed[base, depth] = {}
            for path in sorted(base.glob("/".join("*" * depth))):
                self.claimed.add(str(path).lower())
                # A run that a resume has changed no longer stands for any one setting.
                if (folder := RunFolder(path)).holds_run() and not folder.read_summary().get("changes"):
                    run = _StoredRun(folder)
                    by_seed.setdefault(run.values["seed"], []).append(run)
        return self.unclaimed[base, depth]

    def _free_path(self, wanted: Path) -> Path:
        numbered = (Path(f"{wanted}_{number}") for number in itertools.count(2))
        path = next(path for path in itertools.chain([wanted], numbered) if str(path).lower() not in self.claimed)
        self.claimed.add(str(path).lower())
        return path


def _short_name(varied: dict[str, str]) -> str:
    """Return a folder name such as ppo_lr-0.001_seed-2."""
    parts = []
    for key, value in varied.items():
        prefix = "" if key in ("algo", "env", "network", "experiment") else f"{safe_name(key.split('.')[-1], 24)}-"
        parts.append(prefix + safe_name(value, 24))
    return "_".join(parts)[:100].strip("-.") or "run"
