"""Shows a sweep's progress: a live table on a terminal, a line for each event in a pipe, and the final ranking."""

import statistics
import time
from collections import Counter
from collections.abc import Iterable

from rich.console import Group
from rich.live import Live
from rich.text import Text

from rltrain.analysis.ranking import rank_key, score_of_failure
from rltrain.analysis.tables import HOW_FAILURES_COUNT
from rltrain.config.settings import RunSettings
from rltrain.sweeps.jobs import Job, describe
from rltrain.system.terminal import console, duration, say, score, show, table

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
            say(f"{state:<10}{job.name} at {steps}, {score_name(job.request.settings)} {score(summary.get('score'))}")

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
        returns = score(summary.get("episode_return")), score(summary.get("score"))
        return [job.name, Text(state, _STYLES[state]), steps, *returns, duration(summary.get("seconds", 0))]


def score_name(settings: RunSettings) -> str:
    return f"{'eval' if settings.eval.episodes else 'training'} {settings.eval.metric}"


def show_ranking(jobs: list[Job]) -> None:
    """Rank settings within each env by failure rate and then mean score, in a table for each kind of score."""
    for name in dict.fromkeys(score_name(job.request.settings) for job in jobs):
        _show_ranking_by(name, [job for job in jobs if score_name(job.request.settings) == name])
    if any(job.has_failed() for job in jobs):
        say(HOW_FAILURES_COUNT)


def _known(scores: Iterable[float | None]) -> list[float]:
    return [value for value in scores if value is not None]


def _show_ranking_by(name: str, jobs: list[Job]) -> None:
    groups: dict[tuple[str, str], list[Job]] = {}
    for job in jobs:
        label = describe({key: value for key, value in job.varied.items() if key != "seed"})
        groups.setdefault((job.request.settings.env.name, label or job.request.settings.algo["name"]), []).append(job)
    finished = {key: _known(job.final_score() for job in members) for key, members in groups.items()}
    ranked = []
    for (env, label), members in groups.items():
        goal = members[0].request.settings.eval.goal
        final_scores = finished[env, label]
        on_this_env = [value for (other, _), scores in finished.items() if other == env for value in scores]
        failed = [score_of_failure(on_this_env, job.last_score(), goal) for job in members if job.has_failed()]
        scores = final_scores + _known(failed) if final_scores else []
        mean = statistics.fmean(scores) if scores else None
        std = statistics.stdev(scores) if len(scores) > 1 else None
        row = [label, f"{len(final_scores)}/{len(members)}", score(mean), score(std), len(failed)]
        ranked.append(((env, rank_key(len(final_scores), len(failed), mean, goal)), row))
    header = ["settings", "seeds", name, "std"]
    if any(row[-1] for _, row in ranked):
        header.append("failed")
    say("")
    show(table(header, [row[: len(header)] for _, row in sorted(ranked)], tuple(header[1:])))
