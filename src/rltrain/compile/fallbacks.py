"""Why a function cannot stay compiled, in words that say what to do about it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


class StaleGraphError(Exception):
    """Something that a graph was traced with has changed. The message names it."""


class NotBuiltError(Exception):
    """A guarded function needs machine code for its inputs before it can be called."""


class UntraceableError(Exception):
    """A function does what a graph cannot. The message says what, and where."""


def explain(name: str, error: Exception) -> str:
    start = f"{name} runs eagerly, which is slower, because"
    if isinstance(error, StaleGraphError):
        return f"{start} {error}. To stay compiled, keep what changes in a tensor, and change that in place."
    if isinstance(error, UntraceableError):
        return f"{start} {error}."
    return f"{start} compiling failed ({type(error).__name__}; see train.log)."


@contextmanager
def torch_silenced() -> Iterator[None]:
    """Its loggers print straight to the terminal."""
    silenced = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(silenced)
