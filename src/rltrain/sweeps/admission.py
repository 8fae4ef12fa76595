"""Checks what a sweep's folder holds besides its runs, since the folder may be someone else's."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override

from rltrain.config.keys import ABSENT
from rltrain.config.overrides import spell
from rltrain.config.settings import RunSettings
from rltrain.config.stored import read_settings
from rltrain.config.trust import actions_to_train, is_plain, links_out_of
from rltrain.runs.folder import RunFolder
from rltrain.runs.migrations.upgrade import parse_config
from rltrain.trust.approvals import Action, require_approval

# A sweep opens or writes into these. It replaces its other files whole, which follows no link.
_WRITTEN = ("study.*", ".submit*", "trackers", "trackers/*")
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?")
# This matches the lines of the shipped search spaces, which can name no code, file or variable.
_SHIPPED_LINE = re.compile(r"algo\.(?!demonstrations=)\w+=(tag|log|int|interval|range|choice|true|false|[-+\d.e,() ])+")
_KEY = re.compile(r"\w+(\.\w+)*")
# For these keys, even a single word names a folder.
_PATH_KEYS = ("init_from", "algo.demonstrations")


def admit_sweep(run_dir: str | None) -> None:
    if run_dir:
        root = Path(run_dir).expanduser()
        require_approval(links_out_of(root, _WRITTEN), root)


def admit_study(
    root: Path, space: Mapping[str, Override], own_lines: Sequence[str], numbers: Sequence[Any], points: Sequence[Any]
) -> None:
    """Check the text of a study that becomes overrides: its space, its seeds and budgets, and its trials' values."""
    for file in sorted(root.glob("*/config.yaml")):  # a later refusal would count as a trial's failure
        read_settings(RunFolder(file.parent))
    lines = [str(override.input_line) for override in space.values() if override.input_line not in own_lines]
    lines += [f"{key}={value}" for point in points for key, value in point.items() if not _is_in(space.get(key), value)]
    unsafe = [line for line in lines if not _SHIPPED_LINE.fullmatch(line)]
    unsafe += [str(number) for number in numbers if not _NUMBER.fullmatch(str(number))]
    _require_approval_of(unsafe, root)


def admitted_config(root: Path, text: str) -> dict[str, Any]:
    """Return the config that a study began with, unless it would run code that the user has not approved."""
    settings = RunSettings.parse(parse_config(text, root / "study.jsonl"))
    require_approval(actions_to_train(settings), root)
    return settings.model_dump()


def admitted_overrides(root: Path, stored: dict[str, Any]) -> list[str]:
    """Return `stored` values as overrides. Overrides are trusted, so all but plain words need approval first."""
    lines = {key: f"~{key}" if value is ABSENT else f"{key}={spell(value)}" for key, value in stored.items()}

    def is_harmless(key: str) -> bool:
        return bool(_KEY.fullmatch(key)) and key not in _PATH_KEYS and is_plain([key.split("."), stored[key]])

    _require_approval_of([line for key, line in lines.items() if not is_harmless(key)], root)
    return list(lines.values())


def _require_approval_of(lines: list[str], root: Path) -> None:
    require_approval([Action(f"continue its study with {line:.300}", ["study", line]) for line in lines], root)


def _is_in(sweep: Override | None, value: Any) -> bool:
    """Return whether a trial can have drawn this value from the sweep."""
    if sweep and sweep.is_interval_sweep():
        return bool(_NUMBER.fullmatch(str(value)))
    return sweep is not None and value in itertools.islice(sweep.sweep_string_iterator(), 100_000)
