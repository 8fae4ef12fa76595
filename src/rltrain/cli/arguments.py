"""Reads `rltrain COMMAND FOLDER... key=value...`."""

import re
from pathlib import Path
from typing import Any

from rltrain.config.overrides import parse_values
from rltrain.errors import InputError


def folders_and_options(arguments: list[str]) -> tuple[list[str], dict[str, Any]]:
    """A folder's name may hold `=` too, so an argument that names an existing folder is one."""
    options = [each for each in arguments if re.match(r"[+~]*[\w.][\w.$-]*=", each) and not Path(each).is_dir()]
    return [each for each in arguments if each not in options], parse_values(options)


def run_and_options(arguments: list[str], command: str) -> tuple[str, dict[str, Any]]:
    folders, options = folders_and_options(arguments)
    if len(folders) != 1:
        raise InputError(f"{command} takes one run folder: rltrain {command} RUN [key=value ...]")
    return folders[0], options


def output_file(out: str | None, default: Path) -> Path:
    """`out` may name a folder, where the file gets its usual name."""
    path = Path(out).expanduser() if out else default
    return path / default.name if path.is_dir() or (out or "").endswith("/") else path
