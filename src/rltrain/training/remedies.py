"""The commands that a stopped or failed run prints. Each can be pasted into a shell."""

import itertools
import shlex

from rltrain.config.settings import RunSettings
from rltrain.engine.ranks import Ranks
from rltrain.runs.folder import RunFolder

# A rate at which Adam is stable on nearly any task.
SAFE_RATE = 3e-4


def _program(ranks: Ranks) -> str:
    return f"torchrun --nproc-per-node={ranks.local_count} -m rltrain" if ranks.count > 1 else "rltrain"


def resume_command(folder: RunFolder, ranks: Ranks) -> str:
    return f"{_program(ranks)} resume {folder.quoted}"


def lower_rate_command(folder: RunFolder, settings: RunSettings, ranks: Ranks) -> str:
    """A new run, since this one would diverge again from its checkpoint, and its rate cannot change."""
    rates = [
        f"algo.{key}={min(value / 3, SAFE_RATE):.2g}"
        for key, value in settings.algo.items()
        if key.removesuffix("_final").split("_")[-1] == "lr" and value
    ]
    name = folder.path.resolve().name
    beside = (folder.path.parent / f"{name}_{number}" for number in itertools.count(2))
    free = next(path for path in beside if not path.exists())
    return f"{_program(ranks)} {shlex.join([f'+experiment={folder.config_file}', *rates, f'run_dir={free}'])}"
