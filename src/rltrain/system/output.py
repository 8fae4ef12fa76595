"""Masks secrets in a command's output, and lets a run continue when its pipe or terminal has closed."""

import errno
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

from rltrain.errors import InputError, RunError
from rltrain.trust.secrets import labels, masked

log = logging.getLogger("rltrain")


class _MaskedStream:
    """Masks secrets in what is written. If `may_close` is true, it switches to /dev/null when its reader exits."""

    def __init__(self, stream: Any, may_close: bool) -> None:
        self.stream = stream
        self.may_close = may_close

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        self._call(self.stream.write, masked(text))
        return len(text)

    def flush(self) -> None:
        self._call(self.stream.flush)

    def _call(self, method: Callable[..., Any], *arguments: Any) -> None:
        try:
            method(*arguments)
        except OSError as error:
            if not self.may_close or error.errno not in (errno.EPIPE, errno.EIO):
                raise
            with open(os.devnull, "w") as devnull:
                os.dup2(devnull.fileno(), self.stream.fileno())


@contextmanager
def _masked_streams(may_close: bool) -> Iterator[None]:
    stdout: Any = sys.stdout and _MaskedStream(sys.stdout, may_close)
    stderr: Any = sys.stderr and _MaskedStream(sys.stderr, may_close)
    with redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            yield
        finally:
            if stdout and may_close:
                stdout.flush()  # otherwise Python's own flush at exit would fail on a closed pipe


def output_may_close() -> AbstractContextManager[None]:
    return _masked_streams(may_close=True)


def _mask_record(record: logging.LogRecord) -> bool:
    if labels:
        record.msg, record.args = masked(record.getMessage()), None
        if record.exc_info:
            record.exc_text = masked(logging.Formatter().formatException(record.exc_info))
    return True


@contextmanager
def hiding_secrets() -> Iterator[None]:
    """Mask secrets in whatever is printed, logged or raised during the block, and forget them afterwards."""
    if _mask_record in log.filters:
        yield
        return
    log.addFilter(_mask_record)
    try:
        with _masked_streams(may_close=False):
            yield
    except Exception as error:
        trace = "".join(traceback.format_exception(error))
        if masked(trace) == trace:
            raise
        # The error's causes may quote the secret too, so they are dropped.
        message = masked(str(error) if isinstance(error, InputError | RunError) else trace)
        raise (InputError if isinstance(error, InputError) else RunError)(message) from None
    finally:
        log.removeFilter(_mask_record)
        labels.clear()
