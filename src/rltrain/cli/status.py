"""`rltrain status FOLDER...`"""

from collections import Counter
from pathlib import Path

from rich.text import Text

from rltrain.analysis.runs import find_runs
from rltrain.analysis.status import Status, status_of
from rltrain.cli.arguments import folders_and_options
from rltrain.errors import InputError
from rltrain.system.terminal import duration, say, score, show, table

DEFAULT_FOLDER = "runs"
_HEADER = ["run", "state", "steps", "done", "score", "time", "left", ""]
_STYLES = {"running": "green", "silent": "yellow", "died": "red", "failed": "red", "unreadable": "red"}


def run(arguments: list[str]) -> int:
    folders, options = folders_and_options(arguments)
    if options or not (folders or Path(DEFAULT_FOLDER).is_dir()):
        raise InputError("status takes a run, or a folder of runs: rltrain status FOLDER...")
    statuses = [status_of(each) for each in find_runs(folders or [DEFAULT_FOLDER])]
    show(table(_HEADER, [_row(status) for status in statuses], tuple(_HEADER[2:-1])))
    counts = Counter(status.state for status in statuses)
    if len(statuses) > 1:
        say("\n" + ", ".join(f"{count} {state}" for state, count in counts.items()))
    if counts["died"] or counts["stopped"]:
        say("To continue a run: rltrain resume RUN, or the command that began it or its sweep.")
    return 0


def _row(status: Status) -> list[object]:
    steps = f"{status.steps:,}/{status.total_steps:,}" if status.total_steps else "-"
    done = f"{min(100, 100 * status.steps // status.total_steps)}%" if status.total_steps else "-"
    result = score(status.score) + (f" {status.metric}" if status.score is not None and status.metric else "")
    times = ["-" if seconds is None else duration(seconds) for seconds in (status.seconds, status.seconds_left)]
    return [status.path, Text(status.state, _STYLES.get(status.state, "")), steps, done, result, *times, status.note]
