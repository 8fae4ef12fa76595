"""What Tab offers. Hydra's script for each shell asks for it with `rltrain -sc query=SHELL`."""

import os
import re
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from hydra.errors import HydraException
from hydra.plugins.completion_plugin import DefaultCompletionPlugin
from omegaconf.errors import OmegaConfBaseException

from rltrain.cli import COMMANDS
from rltrain.cli.list import CHOICES
from rltrain.config.composer.loader import PRIMARY, Loader
from rltrain.config.composer.sources import CONF
from rltrain.config.keys import flatten, is_argument
from rltrain.config.overrides import protect_paths
from rltrain.config.request import MAY_CHANGE
from rltrain.config.resume_rules import FIXED_IN_ALGORITHMS
from rltrain.config.yaml_files import read_yaml
from rltrain.errors import InputError
from rltrain.runs.folder import RunFolder

_FLAGS = ("--cfg", "--config-dir", "--help", "--hydra-help", "--multirun", "--version")
_SWITCHES = ("deterministic", "video", "render", "trust")
_VALUES = {"at": ("latest", "best"), "x": ("steps", "time"), "goal": ("max", "min")} | dict.fromkeys(
    _SWITCHES, ("true", "false")
)
_FOLDER_KEYS = ("run_dir", "init_from", "out")


def completions(line: str) -> list[str]:
    """For the last word of a command line."""
    *before, word = [*line.split(), *[""] * line[-1:].isspace()][1:] or [""]
    command = before[0] if before and before[0] in COMMANDS else "train"
    key, equals, value = word.partition("=")
    if equals and key.lstrip("+") in (*_FOLDER_KEYS, "experiment"):
        found = [f"{key}={path}" for path in _paths(value, "experiment" in key)]
    elif word.startswith("-"):
        found = list(_FLAGS) if command == "train" else ["--help"]
    elif command in ("train", "check"):
        found = [*COMMANDS * (not before), *_config_keys(before, word)]
    elif command == "list":
        found = list(CHOICES)
    elif equals:
        found = [f"{key}={each}" for each in _VALUES.get(key, ())]
    else:
        has_folder = any("=" not in each or Path(each).is_dir() for each in before[1:])
        found = _options(command) if has_folder else []
        found += _learning_keys(before[1:]) if command == "resume" else []
        found += _paths(word) if command in ("report", "status") or not has_folder else []
    found = sorted({each for each in found if each.startswith(word)})
    # The script lets the shell split and expand these. Given none, the shell completes file names, and quotes them.
    return found if all(re.fullmatch(r"[\w./=+~:,@%-]+", each) for each in found) else []


def _paths(start: str, with_yaml: bool = False) -> list[str]:
    if start.startswith("~"):
        return []
    head, stem = os.path.split(start)
    found = []
    with suppress(OSError):
        for path in Path(head).iterdir():
            is_shown = stem or not path.name.startswith(".")
            if is_shown and (path.is_dir() or (with_yaml and path.suffix.lower() in (".yaml", ".yml"))):
                found.append(start.removesuffix(stem) + path.name + "/" * path.is_dir())
    return found


def _options(command: str) -> list[str]:
    if command == "resume":
        defaults, _ = read_yaml(CONF / f"{PRIMARY}.yaml")
        sections = [key for key in MAY_CHANGE if key.endswith(".")]
        keys = [key for key in (*MAY_CHANGE, "trust") if key not in (*sections, "jobs")]
        return [f"{key}=" for key in keys + [section + name for section in sections for name in defaults[section[:-1]]]]
    # From the help, since the command's own module takes seconds to import.
    text = (Path(__file__).parent / "help" / f"{command}.txt").read_text(encoding="utf-8")
    return [key.removesuffix("KEY=") for key in re.findall(r"(?m)^  ([\w.]+=)", text)]


def _learning_keys(arguments: list[str]) -> list[str]:
    """The keys of the run's algorithm, and the arguments that it gives. Its config is only read."""
    for path in filter(os.path.isdir, arguments):
        with suppress(InputError):
            keys = flatten(RunFolder(path).read_config())
            return [f"{key}=" for key in keys if _may_offer(key)]
    return []


def _may_offer(key: str) -> bool:
    section, _, name = key.partition(".")
    if section == "algo":
        return name not in ("name", "kind", *FIXED_IN_ALGORITHMS)
    return is_argument(key) and not key.endswith("._target_")


def _config_keys(before: list[str], word: str) -> list[str]:
    """Hydra's groups and keys. A line that does not compose yet has none."""
    overrides = protect_paths([each for each in before if "=" in each and not each.startswith("-")], sweeping=True)
    folder = next((value for flag, value in pairwise(before) if flag in ("--config-dir", "-cd")), None)
    line = " ".join(["--multirun", *overrides, word])
    with suppress(InputError, HydraException, OmegaConfBaseException, AssertionError, ValueError, OSError):
        return DefaultCompletionPlugin(Loader(None, folder))._query(PRIMARY, line)
    return []
