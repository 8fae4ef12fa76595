"""Reads `rltrain COMMAND FOLDER... key=value...`."""

import re
from pathlib import Path
from typing import Any

from rltrain.config.overrides import parse_values
from rltrain.errors import InputError


def folders_and_options(arguments: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Split the arguments. One that names an existing folder counts as a folder, even if it contains `=`."""
    options = [text for text in arguments if re.match(r"[+~]*[\w.][\w.$-]*=", text) and not Path(text).is_dir()]
    return [text for text in arguments if text not in options], parse_values(options)


def run_and_options(arguments: list[str], command: str) -> tuple[str, dict[str, Any]]:
    folders, options = folders_and_options(arguments)
    if len(folders) != 1:
        raise InputError(f"{command} takes one run folder: rltrain {command} RUN [key=value ...]")
    return folders[0], options


def output_file(out: str | None, default: Path) -> Path:
    """Return the file to write. If `out` names a folder, the file keeps its default name inside that folder."""
    path = Path(out).expanduser() if out else default
    return path / default.name if path.is_dir() or (out or "").endswith("/") else path
