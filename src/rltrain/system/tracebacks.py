"""Formats an error in a user's code, with only the user's own frames."""

import traceback
from collections.abc import Callable
from pathlib import Path

from rltrain.errors import InputError, RunError

_RLTRAIN_FOLDER = str(Path(__file__).parents[1])
# Frames in these files only forward a call.
_HIDDEN_FILES = (
    "<frozen importlib",
    "importlib/__init__.py",
    "gymnasium/envs/registration.py",
    "gymnasium/core.py",
    "torch/nn/modules/module.py",
    "torch/utils/_contextlib.py",
    "torch/utils/_device.py",
    "/contextlib.py",
)


def describe_error(error: BaseException) -> str:
    """Return the text that follows "X raised": any frames from outside rltrain, and then the error."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(_RLTRAIN_FOLDER) and not any(name in frame.filename for name in _HIDDEN_FILES)
    ]
    last = "".join(traceback.format_exception_only(error)).strip()
    if isinstance(error, InputError | RunError):
        last = str(error)
    if isinstance(error, SystemExit):
        last = f"SystemExit: it called sys.exit({'' if error.code is None else repr(error.code)})"
    if not frames:
        return f" {last}"
    return f":\nTraceback (most recent call last):\n{''.join(traceback.format_list(frames))}{last}"


def last_own_line(error: BaseException, is_own: Callable[[str], bool]) -> str:
    """Return the last line of the user's code, as in " at my_ppo.py:12", or "". `is_own` tests a module's name."""
    lines = [
        f" at {Path(frame.f_code.co_filename).name}:{number}"
        for frame, number in traceback.walk_tb(error.__traceback__)
        if is_own(frame.f_globals.get("__name__") or "") and not frame.f_code.co_filename.startswith(_RLTRAIN_FOLDER)
    ]
    return lines[-1] if lines else ""
