"""Tells the user why a run has ended, and how to go on. Each command can be pasted into a shell."""

import itertools
import shlex
from typing import Any

from rltrain.algorithms.base import Algorithm
from rltrain.checkpoint.store import Checkpoints
from rltrain.config.overrides import spell
from rltrain.config.settings import RunSettings
from rltrain.envs.given import PREFIX
from rltrain.errors import DivergedError, InputError, RunError
from rltrain.runs.folder import RunFolder
from rltrain.runtime.memory import OUT_OF_MEMORY, is_out_of_memory
from rltrain.runtime.ranks import Ranks
from rltrain.system.imports import own_code
from rltrain.system.tracebacks import describe_error, last_own_line

# At this learning rate, Adam is stable on nearly any task.
SAFE_RATE = 3e-4
# The command line does not read these words as text.
_RESERVED = ("null", "true", "false", "inf", "nan")


class Remedies:
    def __init__(self, folder: RunFolder, settings: RunSettings, ranks: Ranks, has_python_callbacks: bool) -> None:
        self.folder = folder
        self.settings = settings
        self.ranks = ranks
        # No command can build an object from Python, or a class of the script itself.
        has_python_objects = has_python_callbacks or settings.env.id.startswith(PREFIX)
        self.needs_python = has_python_objects or "__main__:" in settings.model_dump_json()

    def to_continue(self) -> str:
        if self.needs_python:
            return f"the same rltrain.train, with {f'run_dir={self.folder.path}'!r}"
        return resume_command(self.folder, self.ranks)

    def to_use_policy(self) -> str:
        return f"rltrain.load({str(self.folder.path)!r})" if self.needs_python else f"rltrain eval {self.folder.quoted}"

    def after_failure(self, error: BaseException) -> str:
        """Return the lines that follow the error's own message."""
        saved = Checkpoints(self.folder.checkpoints).steps()
        intact = f"\nThe checkpoint at step {saved[-1]:,} is intact." if saved else ""
        if not isinstance(error, DivergedError):
            return f"{intact} Once the cause is mended: {self.to_continue()}" if saved else ""
        if self.needs_python:
            go_on = " To go on from it, give a smaller algo.lr and allow_changes=True."
            start_again = ", give a smaller algo.lr and another run_dir."
        else:
            go_on = f" To go on from it more slowly: {resume_command(self.folder, self.ranks, self._lower_rates())}"
            start_again = f": {self._command_for_lower_rates()}"
        return f"{intact}{go_on if saved else ''}\nTo start again at a lower rate{start_again}"

    def _lower_rates(self) -> dict[str, float]:
        return {
            f"algo.{key}": float(f"{min(value / 3, SAFE_RATE):.2g}")
            for key, value in self.settings.algo.items()
            if key.removesuffix("_final").split("_")[-1] == "lr" and value
        }

    def _command_for_lower_rates(self) -> str:
        """Return the command for a new run, in a folder beside this one."""
        rates = [f"{key}={rate}" for key, rate in self._lower_rates().items()]
        name = self.folder.path.resolve().name
        siblings = (self.folder.path.parent / f"{name}_{number}" for number in itertools.count(2))
        run_dir = next(path for path in siblings if not path.exists())
        arguments = [f"+experiment={self.folder.config_file}", *rates, f"run_dir={run_dir}"]
        return f"{_program(self.ranks)} {shlex.join(arguments)}"


def resume_command(folder: RunFolder, ranks: Ranks, changes: dict[str, Any] | None = None) -> str:
    overrides = [f"{key}={_as_override(value)}" for key, value in (changes or {}).items()]
    return f"{_program(ranks)} resume {folder.quoted} {shlex.join(overrides)}".strip()


def _program(ranks: Ranks) -> str:
    return f"torchrun --nproc-per-node={ranks.local_count} -m rltrain" if ranks.count > 1 else "rltrain"


def _as_override(value: Any) -> str:
    """Return the value as a user would type it. A word needs no quotes."""
    is_word = isinstance(value, str) and value.isidentifier() and value.lower() not in _RESERVED
    return value if is_word else spell(value)


def describe_failure(error: BaseException, folder: RunFolder) -> str:
    if is_out_of_memory(error):
        return OUT_OF_MEMORY
    if isinstance(error, OSError) and error.strerror:
        return f"cannot write {error.filename or folder.path}: {error.strerror}. Free some space or fix the path."
    return str(error) if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {error}"


def explain_to_user(error: BaseException, folder: RunFolder, algorithm: Algorithm) -> str | None:
    """Return the message to show in place of a traceback, or None if the error should be raised as it is."""
    kind = algorithm.settings.kind
    is_unforeseen = isinstance(error, Exception) and not isinstance(error, InputError | RunError)
    is_from_users_algorithm = ":" in kind and last_own_line(error, own_code(type(algorithm)))
    if is_unforeseen and is_from_users_algorithm and not is_out_of_memory(error):
        message = f"{kind} raised{describe_error(error)}"
        if "require grad" in message:
            message += "\nGradients are off outside a loss: use torch.enable_grad()."
        return message
    return describe_failure(error, folder) if isinstance(error, RunError | OSError) else None
