"""Shows a sweep's progress: a live table on a terminal, and a line for each event in a pipe."""

import time
from collections import Counter
from typing import Any

from rich.console import Group
from rich.live import Live
from rich.text import Text

from rltrain.config.settings import RunSettings
from rltrain.sweeps.jobs import Job
from rltrain.system.terminal import console, duration, say, score, table

_STYLES = {"running": "cyan", "failed": "red", "waiting": "dim", "stopped": "yellow", "finished": "green"}


class Board:
    def __init__(self, jobs: list[Job]) -> None:
        self.jobs = jobs
        self.drawn_at = 0.0
        self.states = {job.name: "finished" if job.is_finished() else "waiting" for job in jobs}
        self.waiting = [job for job in jobs if self.states[job.name] == "waiting"]  # when the board was made
        self.relayed: set[str] = set()
        self.live = Live(console=console, auto_refresh=False, transient=True) if console.is_terminal else None

    def change(self, job: Job, state: str) -> None:
        self.states[job.name] = state
        summary = job.folder.read_summary()
        steps = f"step {summary.get('steps', 0):,}"
        if state == "failed":
            cause = (summary.get("error") or "no message").splitlines()[-1]
            say(f"failed    {job.name}: {cause} (see {job.folder.log_file})", "red")
        elif self.live:
            self.drawn_at = 0.0
        elif state == "running":
            say(f"resumed   {job.name} from {steps}" if job.has_begun() else f"started   {job.name}")
        else:
            say(f"{state:<10}{job.name} at {steps}, {score_name(job.request.settings)} {_score_text(summary)}")

    def relay(self, job: Job, warnings: list[str]) -> None:
        """Show each warning once, however many jobs give it."""
        for warning in warnings:
            if warning not in self.relayed:
                self.relayed.add(warning)
                say(f"{job.name}: {warning}", "yellow")

    def refresh(self) -> None:
        if self.live is None or time.monotonic() - self.drawn_at < 0.5:
            return
        self.drawn_at = time.monotonic()
        shown = self.jobs
        room = max(3, console.height - 6)
        if len(shown) > room:
            shown = sorted(shown, key=lambda job: list(_STYLES).index(self.states[job.name]))[:room]
        header = ["job", "status", "steps", "return", score_name(self.jobs[0].request.settings), "time"]
        counts = ", ".join(f"{count} {state}" for state, count in Counter(self.states.values()).items())
        rows = table(header, list(map(self._row, shown)), tuple(header[2:]))
        self.live.update(Group(rows, Text(counts)), refresh=True)

    def _row(self, job: Job) -> list[object]:
        state = self.states[job.name]
        summary = job.folder.read_summary()
        steps = f"{summary.get('steps', 0):,}/{job.request.settings.total_steps:,}"
        returns = score(summary.get("episode_return")), _score_text(summary)
        return [job.name, Text(state, _STYLES[state]), steps, *returns, duration(summary.get("seconds", 0))]


def _score_text(summary: dict[str, Any]) -> str:
    is_over = summary.get("score") is not None and summary.get("broken_limits")
    return score(summary.get("score")) + (", over a limit" if is_over else "")


def score_name(settings: RunSettings) -> str:
    return f"{'eval' if settings.eval.episodes else 'training'} {settings.eval.metric}"
