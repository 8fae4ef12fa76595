"""Prints to the terminal. Everything is plain text, so that rich never reads a name in brackets as markup."""

import logging
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rltrain.system.user_warnings import UserWarnings, log_warning
from rltrain.trust.secrets import masked

log = logging.getLogger("rltrain")

WARNING = "warning: "


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Stop printing but keep training when the pipe's reader has exited."""
        self.quiet = True


# Without force_jupyter=False, rich would put each line in its own output box in a notebook.
console = _Console(markup=False, highlight=False, emoji=False, force_jupyter=False)


def plain(text: object) -> str:
    """Return the text with secrets masked and terminal control characters replaced."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", masked(str(text)))


def say(text: str, style: str = "") -> None:
    with suppress(OSError):
        console.print(Text(plain(text), style), soft_wrap=True)


def table(header: list[str], rows: list[list[Any]], numeric: tuple[str, ...] = ()) -> Table:
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in header:
        result.add_column(Text(plain(name)), justify="right" if name in numeric else "left", overflow="fold")
    for row in rows:
        result.add_row(*(cell if isinstance(cell, Text) else Text(plain(cell)) for cell in row))
    return result


def show(shown: Table) -> None:
    if console.is_terminal:
        console.print(shown)
        return
    # A pipe has no width, so nothing in it is folded or padded.
    for line in console.render_lines(shown, console.options.update_width(1000), pad=False):
        say("".join(segment.text for segment in line).rstrip())


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}"


def score(value: float | None, spread: float = 0.0) -> str:
    """Format a score. A large one gets enough decimals to show differences of the size of `spread`."""
    if value is None or math.isnan(value):
        return "-"
    decimals = min(6, 1 - math.floor(math.log10(spread))) if 0 < spread < 1 else 1
    return f"{value:,.{decimals}f}" if abs(value) >= 10 else f"{value:.3g}"


class _ScreenHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            say(WARNING + record.getMessage(), "yellow")
        else:
            say(record.getMessage())


@contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    level, propagates = log.level, log.propagate
    log.setLevel(logging.DEBUG)
    log.propagate = False
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagates
        with suppress(OSError):
            handler.close()


@contextmanager
def messages_on_screen(shown: bool = True) -> Iterator[None]:
    """Show rltrain's messages and the warnings of the user's code. Libraries' warnings go to the log file."""
    has_handler = any(isinstance(handler, _ScreenHandler) for handler in log.handlers)
    handler = _ScreenHandler(logging.INFO) if shown and not has_handler else logging.NullHandler()
    with logging_to(handler), warnings.catch_warnings():
        if not isinstance(warnings.showwarning, UserWarnings):  # keep an outer block's record of what was shown
            warnings.showwarning = UserWarnings(log_warning)
        yield
