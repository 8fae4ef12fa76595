"""The `rltrain` command. Each subcommand's module is imported only when it runs, so that help is quick."""

import importlib
import io
import os
import signal
import sys
import traceback
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from rltrain.errors import InputError, RunError

COMMANDS = ("resume", "eval", "export", "report", "check", "list")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal that lacks a character must not end a run
    sys.exit(exit_code_of(lambda: dispatch(sys.argv[1:])))


def dispatch(arguments: list[str]) -> int:
    command = arguments[0] if arguments and arguments[0] in COMMANDS else "train"
    if not arguments or {"-h", "--help"} & set(arguments):
        print((Path(__file__).parent / "help" / f"{command}.txt").read_text(encoding="utf-8"), end="")
        return 0
    if arguments == ["--version"]:
        print(f"rltrain {version('rltrain')}")
        return 0
    from rltrain.terminal import messages_on_screen

    with messages_on_screen(os.environ.get("RANK", "0") == "0"):
        return importlib.import_module(f"rltrain.cli.{command}").run(arguments[command != "train" :])


def exit_code_of(action: Callable[[], int]) -> int:
    """Run `action`. An error becomes a message and an exit code; only an unforeseen one shows its traceback."""
    try:
        return action()
    except (InputError, RunError) as error:
        from rltrain.terminal import plain

        print(f"rltrain: {plain(error)}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("rltrain: interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except OSError as error:
        print(f"rltrain: {error}", file=sys.stderr)
        return 1
    except Exception:
        traceback.print_exc()
        return 1
