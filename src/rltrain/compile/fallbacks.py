"""The errors that make a function fall back to eager code, and the warnings that explain them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


class StaleGraphError(Exception):
    """A value that a graph was traced with has changed. The message names it."""


class NotBuiltError(Exception):
    """A guarded function was called before its machine code was built for these inputs."""


class UntraceableError(Exception):
    """A function does something that a graph cannot. The message says what, and where."""


def explain(name: str, error: Exception) -> str:
    start = f"{name} runs eagerly, which is slower, because"
    if isinstance(error, StaleGraphError):
        return f"{start} {error}. To stay compiled, keep what changes in a tensor, and change that in place."
    if isinstance(error, UntraceableError):
        return f"{start} {error}."
    return f"{start} compiling failed ({type(error).__name__}; see train.log)."


@contextmanager
def torch_silenced() -> Iterator[None]:
    """Disable logging, because torch's loggers print straight to the terminal."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(previous_level)
