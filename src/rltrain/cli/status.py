"""`rltrain status FOLDER...`"""

from collections import Counter
from pathlib import Path

from rich.text import Text

from rltrain.analysis.runs import StoredRun, find_runs, state_of
from rltrain.cli.arguments import folders_and_options
from rltrain.config.changes import describe_changes
from rltrain.errors import InputError
from rltrain.system.terminal import duration, say, score, show, table

DEFAULT_FOLDER = "runs"
_HEADER = ["run", "state", "steps", "done", "score", "time", "left", ""]
_STYLES = {"running": "green", "silent": "yellow", "died": "red", "failed": "red", "unreadable": "red"}


def run(arguments: list[str]) -> int:
    folders, options = folders_and_options(arguments)
    if options or not (folders or Path(DEFAULT_FOLDER).is_dir()):
        raise InputError("status takes a run, or a folder of runs: rltrain status FOLDER...")
    runs = find_runs(folders or [DEFAULT_FOLDER])
    states = [state_of(run) for run in runs]
    show(table(_HEADER, [_row(run, *state) for run, state in zip(runs, states)], tuple(_HEADER[2:-1])))
    counts = Counter(state for state, _ in states)
    if len(runs) > 1:
        say("\n" + ", ".join(f"{count} {state}" for state, count in counts.items()))
    if counts["died"] or counts["stopped"]:
        say("To continue a run, use `rltrain resume RUN`, or repeat the command that began the run or its sweep.")
    return 0


def _row(run: StoredRun, state: str, note: str) -> list[object]:
    numbers = {key: value for key, value in run.summary.items() if isinstance(value, int | float)}
    steps = int(numbers.get("steps", 0))
    total_steps = run.settings.get("total_steps")
    total_steps = int(total_steps) if isinstance(total_steps, int | float) else 0
    progress = [f"{steps:,}/{total_steps:,}", f"{min(100, 100 * steps // total_steps)}%"] if total_steps else ["-", "-"]
    left = _seconds_left(numbers, total_steps - steps) if state in ("running", "stopped", "died") else None
    times = ["-" if seconds is None else duration(seconds) for seconds in (numbers.get("seconds"), left)]
    broken = run.summary.get("broken_limits") if "score" in numbers else None
    over = f"over the limit on {' and '.join(map(str, broken))}" if broken else ""
    note = "; ".join(filter(None, [note, over, describe_changes(run.summary.get("changes", []))]))
    result = _latest_score(numbers, run.summary.get("metric", "return"))
    return [run.path, Text(state, _STYLES.get(state, "")), *progress, result, *times, note]


def _latest_score(numbers: dict[str, float], metric: str) -> str:
    """Format the run's score, or its return in training if it has not been evaluated yet."""
    if "score" in numbers:
        return score(numbers["score"]) if metric == "return" else f"{score(numbers['score'])} {metric}"
    return f"{score(numbers['episode_return'])} in training" if "episode_return" in numbers else score(None)


def _seconds_left(numbers: dict[str, float], steps_left: int) -> float | None:
    """Estimate the time left at the run's recent speed, or else at its mean speed."""
    rate = numbers.get("steps_per_second")
    return numbers.get("seconds_left") or (max(0, steps_left) / rate if rate else None)
