"""Checks what a sweep's folder holds besides its runs, since the folder may be someone else's."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override

from rltrain.config.keys import ABSENT
from rltrain.config.overrides import spell
from rltrain.config.stored import read_settings
from rltrain.config.trust import is_plain, links_out_of
from rltrain.runs.folder import RunFolder
from rltrain.trust.approvals import Action, require_approval

# What a sweep opens or writes into. Its other files are replaced whole, which follows no link.
_WRITTEN = ("study.*", ".submit*", "trackers", "trackers/*")
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?")
# The lines of the searches that rltrain ships. They can name no code, file or variable.
_SHIPPED_LINE = re.compile(r"algo\.(?!demonstrations=)\w+=(tag|log|int|interval|range|choice|true|false|[-+\d.e,() ])+")
_KEY = re.compile(r"\w+(\.\w+)*")
# In these, even one word is a folder.
_PATH_KEYS = ("init_from", "algo.demonstrations")


def admit_sweep(run_dir: str | None) -> None:
    if run_dir:
        root = Path(run_dir).expanduser()
        require_approval(links_out_of(root, _WRITTEN), root)


def admit_study(
    root: Path, space: Mapping[str, Override], own_lines: Sequence[str], numbers: Sequence[Any], trials: Sequence[Any]
) -> None:
    """A study's text becomes overrides: those of its `space`, its seeds and budgets as `numbers`, and its trials'."""
    for file in sorted(root.glob("*/config.yaml")):  # now, or a refusal would count as a trial's failure
        read_settings(RunFolder(file.parent))
    lines = [str(each.input_line) for each in space.values() if each.input_line not in own_lines]
    lines += [line for trial in trials for line in _lines_outside(space, trial.user_attrs.get("settings", {}))]
    unsafe = [line for line in lines if not _SHIPPED_LINE.fullmatch(line)]
    unsafe += [str(each) for each in numbers if not _NUMBER.fullmatch(str(each))]
    _require_approval_of(unsafe, root)


def admitted_overrides(root: Path, stored: dict[str, Any]) -> list[str]:
    """Return a trial's `stored` values as overrides. Those count as typed, so all but mere words need approval."""
    lines = {key: f"~{key}" if value is ABSENT else f"{key}={spell(value)}" for key, value in stored.items()}

    def is_harmless(key: str) -> bool:
        return bool(_KEY.fullmatch(key)) and key not in _PATH_KEYS and is_plain([key.split("."), stored[key]])

    _require_approval_of([line for key, line in lines.items() if not is_harmless(key)], root)
    return list(lines.values())


def _require_approval_of(lines: list[str], root: Path) -> None:
    require_approval([Action(f"continue its study with {line:.300}", ["study", line]) for line in lines], root)


def _lines_outside(space: Mapping[str, Override], settings: dict[str, Any]) -> Iterator[str]:
    """Yield those of a trial's settings that it cannot have drawn."""
    for key, value in settings.items():
        if key in space and space[key].is_interval_sweep():
            is_drawn = bool(_NUMBER.fullmatch(str(value)))
        else:
            is_drawn = key in space and value in itertools.islice(space[key].sweep_string_iterator(), 100_000)
        if not is_drawn:
            yield f"{key}={value}"
