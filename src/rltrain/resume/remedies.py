"""The commands that a stopped or failed run prints. Each can be pasted into a shell."""

import itertools
import shlex
from typing import Any

from rltrain.config.overrides import spell
from rltrain.config.settings import RunSettings
from rltrain.runs.folder import RunFolder
from rltrain.runtime.ranks import Ranks

# A rate at which Adam is stable on nearly any task.
SAFE_RATE = 3e-4
# The words that the command line does not read as text.
_RESERVED = ("null", "true", "false", "inf", "nan")


def _program(ranks: Ranks) -> str:
    return f"torchrun --nproc-per-node={ranks.local_count} -m rltrain" if ranks.count > 1 else "rltrain"


def resume_command(folder: RunFolder, ranks: Ranks, changes: dict[str, Any] | None = None) -> str:
    overrides = [f"{key}={_typed(value)}" for key, value in (changes or {}).items()]
    return f"{_program(ranks)} resume {folder.quoted} {shlex.join(overrides)}".strip()


def _typed(value: Any) -> str:
    """Return the value as a user would type it. A word needs no quotes."""
    is_word = isinstance(value, str) and value.isidentifier() and value.lower() not in _RESERVED
    return value if is_word else spell(value)


def lower_rates(settings: RunSettings) -> dict[str, float]:
    return {
        f"algo.{key}": float(f"{min(value / 3, SAFE_RATE):.2g}")
        for key, value in settings.algo.items()
        if key.removesuffix("_final").split("_")[-1] == "lr" and value
    }


def lower_rate_command(folder: RunFolder, settings: RunSettings, ranks: Ranks) -> str:
    """Return the command for a new run, in a folder beside this one."""
    rates = [f"{key}={rate}" for key, rate in lower_rates(settings).items()]
    name = folder.path.resolve().name
    beside = (folder.path.parent / f"{name}_{number}" for number in itertools.count(2))
    free = next(path for path in beside if not path.exists())
    return f"{_program(ranks)} {shlex.join([f'+experiment={folder.config_file}', *rates, f'run_dir={free}'])}"
