"""Lists the completions for Tab. Hydra's script for each shell asks for them with `rltrain -sc query=SHELL`.

Importing torch takes seconds, so the commands' options and the algorithms' keys are read from the files in `help/`.
"""

import glob
import json
import os
import re
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from hydra.errors import HydraException
from hydra.plugins.completion_plugin import DefaultCompletionPlugin
from omegaconf.errors import OmegaConfBaseException

from rltrain.cli import COMMANDS
from rltrain.cli.list import CHOICES
from rltrain.config.composer.loader import PRIMARY, Loader
from rltrain.config.keys import flatten, is_argument
from rltrain.config.overrides import protect_paths
from rltrain.config.request import MAY_CHANGE
from rltrain.config.resume_rules import FIXED_IN_ALGORITHMS
from rltrain.config.settings import SECTIONS
from rltrain.errors import InputError
from rltrain.runs.folder import RunFolder

_HELP = Path(__file__).parent / "help"
_FLAGS = ("--cfg", "--config-dir", "--help", "--hydra-help", "--multirun", "--version")
_SWITCHES = ("deterministic", "video", "render", "trust")
_VALUES = {"at": ("latest", "best"), "x": ("steps", "time"), "goal": ("max", "min")} | dict.fromkeys(
    _SWITCHES, ("true", "false")
)
_FOLDER_KEYS = ("run_dir", "init_from", "out")


class _CompletingLoader(Loader):
    """Takes the algorithm's keys from the copy that scripts/tools/reference.py writes, and imports no algorithm."""

    def add_algorithm_defaults(self, values: dict[str, Any], is_needed: bool) -> None:
        defaults = json.loads((_HELP / "algorithm_keys.json").read_text(encoding="utf-8"))
        if isinstance(algo := values.get("algo"), dict):
            keys: Any = next((defaults[name] for name in reversed(self.state.algorithm_files) if name in defaults), {})
            for switch in algo:
                keys |= defaults.get(f"algo.{switch}", {})
            values["algo"] = keys | algo


def completions(line: str) -> list[str]:
    """Return the completions of the last word of a command line."""
    words = line.split()[1:]
    if line[-1:].isspace() or not words:
        words.append("")
    *before, word = words
    command = before[0] if before and before[0] in COMMANDS else "train"
    key, equals, value = word.partition("=")
    if equals and key.lstrip("+") in (*_FOLDER_KEYS, "experiment"):
        offers = [f"{key}={path}" for path in _paths(value, "experiment" in key)]
    elif word.startswith("-"):
        offers = list(_FLAGS) if command == "train" else ["--help"]
    elif command in ("train", "check"):
        offers = _config_keys(before, word) + ([] if before else list(COMMANDS))
    elif command == "list":
        offers = list(CHOICES)
    elif equals:
        offers = [f"{key}={choice}" for choice in _VALUES.get(key, ())]
    else:
        has_folder = any("=" not in argument or Path(argument).is_dir() for argument in before[1:])
        offers = _options(command) if has_folder else []
        offers += _learning_keys(before[1:]) if command == "resume" else []
        offers += _paths(word) if command in ("report", "status") or not has_folder else []
    offers = sorted({offer for offer in offers if offer.startswith(word)})
    # The shell would split or expand other characters. Given no offers, it completes file names itself, with quotes.
    return offers if all(re.fullmatch(r"[\w./=+~:,@%-]+", offer) for offer in offers) else []


def _paths(start: str, with_yaml: bool = False) -> list[str]:
    paths = glob.glob(f"{glob.escape(start)}*")
    files = [path for path in paths if with_yaml and path.lower().endswith((".yaml", ".yml"))]
    return files + [f"{path}/" for path in paths if os.path.isdir(path)]


def _options(command: str) -> list[str]:
    if command == "resume":
        sections = [key for key in MAY_CHANGE if key.endswith(".")]
        keys = [key for key in (*MAY_CHANGE, "trust") if key not in (*sections, "jobs")]
        keys += [section + name for section in sections for name in SECTIONS[section[:-1]].model_fields]
        return [f"{key}=" for key in keys]
    text = (_HELP / f"{command}.txt").read_text(encoding="utf-8")
    return [key.removesuffix("KEY=") for key in re.findall(r"(?m)^  ([\w.]+=)", text)]


def _learning_keys(arguments: list[str]) -> list[str]:
    """Return the keys of the run's algorithm and the arguments in its config, without importing any of its code."""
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
    """Return the config groups and keys that Hydra offers, or none if the line does not compose yet."""
    overrides = protect_paths([text for text in before if "=" in text and not text.startswith("-")], sweeping=True)
    folder = next((value for flag, value in pairwise(before) if flag in ("--config-dir", "-cd")), None)
    line = " ".join(["--multirun", *overrides, word])
    with suppress(InputError, HydraException, OmegaConfBaseException, AssertionError, ValueError, OSError):
        return DefaultCompletionPlugin(_CompletingLoader(None, folder))._query(PRIMARY, line)
    return []
