"""Shows an error in a user's code by the user's own frames."""

import traceback
from pathlib import Path

_OWN = str(Path(__file__).parents[1])
# Frames that only pass a call on.
_PLUMBING = (
    "<frozen importlib",
    "importlib/__init__.py",
    "gymnasium/envs/registration.py",
    "gymnasium/core.py",
    "torch/nn/modules/module.py",
)


def describe_error(error: BaseException) -> str:
    """What follows "X raised": the error alone, or after the frames that are not rltrain's if there are any."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(_OWN) and not any(name in frame.filename for name in _PLUMBING)
    ]
    last = "".join(traceback.format_exception_only(error)).strip()
    if isinstance(error, SystemExit):
        last = f"SystemExit: it called sys.exit({'' if error.code is None else repr(error.code)})"
    if not frames:
        return f" {last}"
    return f":\nTraceback (most recent call last):\n{''.join(traceback.format_list(frames))}{last}"
