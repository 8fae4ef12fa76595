"""The `rltrain` command. Each subcommand's module is imported only when it runs, so that help is quick."""

import importlib
import io
import os
import sys
from pathlib import Path

from rltrain.cli import COMMANDS
from rltrain.system.exit_codes import exit_code_of
from rltrain.system.process import configure_process


def main() -> None:
    configure_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal that lacks a character must not end a run
    sys.exit(exit_code_of(lambda: dispatch(sys.argv[1:])))


def dispatch(arguments: list[str]) -> int:
    command = arguments[0] if arguments and arguments[0] in COMMANDS else "train"
    asks_for_help = not arguments or {"-h", "--help"} & set(arguments)
    algorithms = [argument.removeprefix("algo=") for argument in arguments if argument.startswith("algo=")]
    if asks_for_help and algorithms and command == "train":
        from rltrain.cli.list import show_keys

        for name in algorithms[-1].split(","):
            show_keys(name)
        return 0
    if asks_for_help:
        print((Path(__file__).parent / "help" / f"{command}.txt").read_text(encoding="utf-8"), end="")
        return 0
    if arguments == ["--version"]:
        from importlib.metadata import version

        print(f"rltrain {version('rltrain')}")
        return 0
    from rltrain.system.terminal import messages_on_screen
    from rltrain.trust.approvals import take_trust, trusting

    arguments, trust = take_trust(arguments) if command in ("train", "resume", "check") else (arguments, False)
    with messages_on_screen(os.environ.get("RANK", "0") == "0"), trusting(trust):
        module = importlib.import_module(f"rltrain.cli.{command}")
        return module.run(arguments if command == "train" else arguments[1:])
