"""Lets a run go on when whatever was reading its output has gone: the end of a pipe, or a closed terminal."""

import errno
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

from rltrain.trust.secrets import masked


class _Forgiving:
    """A stream that turns into /dev/null when its reader goes."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        self._try(self.stream.write, masked(text))
        return len(text)

    def flush(self) -> None:
        self._try(self.stream.flush)

    def _try(self, method: Callable[..., Any], *arguments: Any) -> None:
        try:
            method(*arguments)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())


@contextmanager
def output_may_close() -> Iterator[None]:
    output: Any = sys.stdout and _Forgiving(sys.stdout)
    errors: Any = sys.stderr and _Forgiving(sys.stderr)
    with redirect_stdout(output), redirect_stderr(errors):
        try:
            yield
        finally:
            if output:
                output.flush()  # or Python's own, at exit, would fail
