"""The results that `rltrain eval name=NAME` stores in a run's folder, for `rltrain report eval=NAME`."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from rltrain.errors import InputError
from rltrain.runs.folder import RunFolder

# Each measure, such as "return" or "info/cost", has a value for every episode, or None where the episode lacks it.
Columns = dict[str, list[float | None]]


@dataclass(frozen=True)
class StoredEvaluation:
    step: int  # of the checkpoint that played
    conditions: dict[str, Any]  # the settings that picked the episodes; results are comparable only if these are equal
    episodes: Columns
    baselines: dict[str, Columns]  # the policies that played the same episodes and are not runs, by name

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode() + b"\n"


def evaluation_file(folder: RunFolder, name: str) -> Path:
    return folder.path / "eval" / f"{name}.json"


def evaluation_names(folder: RunFolder) -> list[str]:
    return sorted(file.stem for file in folder.path.glob("eval/*.json"))


def read_evaluation(folder: RunFolder, name: str) -> StoredEvaluation | None:
    """Return None if the run has no evaluation of this name."""
    if name not in evaluation_names(folder):
        return None
    file = evaluation_file(folder, name)
    try:
        return TypeAdapter(StoredEvaluation).validate_json(file.read_bytes())
    except (OSError, ValidationError) as error:
        raise InputError(f"{file} is not a stored evaluation. Make it again with rltrain eval.") from error
