"""Checks what a sweep's folder holds besides its runs, since the folder may be someone else's."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override

from rltrain.config.stored import read_settings
from rltrain.config.trust import links_out_of
from rltrain.errors import InputError
from rltrain.runs.folder import RunFolder
from rltrain.system.approvals import Action, require_approval
from rltrain.training.variable_changes import name_changed_variables

# What a sweep opens or writes into. Its other files are replaced whole, which follows no link.
_WRITTEN = ("study.*", ".submit*", "trackers", "trackers/*")
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?")
# The lines of the searches that rltrain ships. They can name no code, file or variable.
_SHIPPED_LINE = re.compile(r"algo\.\w+=(tag|log|int|interval|range|choice|true|false|[-+\d.e,() ])+")


def admit_sweep(run_dir: str | None) -> None:
    if not run_dir:
        return
    root = Path(run_dir).expanduser()
    require_approval(links_out_of(root, _WRITTEN), root)
    for file in sorted(root.glob("*/config.yaml")):
        with suppress(InputError):  # which is raised again where the run is needed
            if name_changed_variables(read_settings(RunFolder(file.parent)), RunFolder(file.parent)):
                break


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
    require_approval([Action(f"continue its study with {line:.300}", ["study", line]) for line in unsafe], root)


def _lines_outside(space: Mapping[str, Override], settings: dict[str, Any]) -> Iterator[str]:
    """Yield those of a trial's settings that it cannot have drawn."""
    for key, value in settings.items():
        if key in space and space[key].is_interval_sweep():
            is_drawn = bool(_NUMBER.fullmatch(str(value)))
        else:
            is_drawn = key in space and value in itertools.islice(space[key].sweep_string_iterator(), 100_000)
        if not is_drawn:
            yield f"{key}={value}"
