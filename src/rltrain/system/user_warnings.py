"""Shows each warning from the user's own code once, and sends the warnings of libraries to the log file."""

import inspect
import logging
import os
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from rltrain.system.imports import is_named_by_user, is_users_module

log = logging.getLogger("rltrain")

# A line whose text changes at every step must not fill the screen.
MAX_TEXTS_PER_LINE = 5
# A warning that is raised in one of these modules is attributed to their caller.
_FORWARDING_MODULES = ("warnings.", "_py_warnings.", "numpy.", "gymnasium.logger.")


class RelayedWarning(UserWarning):
    """A warning of the user's code in a worker process, which is raised again in the trainer."""


class UserWarnings:
    """Replaces `warnings.showwarning`. It calls `show(text, file, line)` for each distinct warning in user code."""

    def __init__(self, show: Callable[[str, str, int], None]) -> None:
        self.show = show
        self.shown: defaultdict[tuple[str, int], set[str]] = defaultdict(set)

    def __call__(
        self, message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any
    ) -> None:
        text = str(message)
        place = (filename, lineno) if category is RelayedWarning else _place_in_users_code()
        if place is None or len(self.shown[place]) >= MAX_TEXTS_PER_LINE:
            log.debug("%s: %s", category.__name__, text)
        elif text not in self.shown[place]:
            self.shown[place].add(text)
            self.show(text, *place)


def log_warning(text: str, file: str, line: int) -> None:
    log.warning("%s:%s: %s", os.path.basename(file), line, text)


def _place_in_users_code() -> tuple[str, int] | None:
    """Return the file and line that raised the current warning, ignoring `stacklevel`, or None in a library."""
    frame = inspect.currentframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module != __name__ and not f"{module}.".startswith(_FORWARDING_MODULES):
            is_users = module == "__main__" or is_users_module(module) or is_named_by_user(module)
            return (frame.f_code.co_filename, frame.f_lineno) if is_users else None
        frame = frame.f_back
    return None
