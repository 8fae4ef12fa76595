"""The errors that reach users as a message instead of a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """What the user asked for is wrong. The message names the cause and the remedy."""


class RunError(RuntimeError):
    """A run that was set up correctly failed."""


class DivergedError(RunError):
    """A loss, a weight or an action is no longer finite."""


_ADVICE = "See `rltrain list` for names and `rltrain --cfg job` for keys."


def suggest(name: str, known: Iterable[str], advice: str = _ADVICE) -> str:
    """The sentence that follows "unknown X": the nearest known name, or the choices when none is near."""
    by_lowercase = {choice.lower(): choice for choice in known}
    if nearest := difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0.65):
        return f"Did you mean {by_lowercase[nearest[0]]}?"
    if 0 < len(by_lowercase) <= 24:
        return f"Choose from: {', '.join(sorted(by_lowercase.values()))}."
    return advice
