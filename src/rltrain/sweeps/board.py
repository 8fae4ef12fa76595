"""What a sweep shows: a live table on a terminal, a line for each event in a pipe, and the final ranking."""

import statistics
import time
from collections import Counter

from rich.console import Group
from rich.live import Live
from rich.text import Text

from rltrain.sweeps.jobs import Job, describe
from rltrain.system.terminal import console, duration, say, score, show, table

_STYLES = {"running": "cyan", "failed": "red", "waiting": "dim", "stopped": "yellow", "finished": "green"}


class Board:
    def __init__(self, jobs: list[Job]) -> None:
        self.jobs = jobs
        self.drawn = 0.0
        self.states = {job.name: "finished" if job.is_finished() else "waiting" for job in jobs}
        self.relayed: set[str] = set()
        self.live = Live(console=console, auto_refresh=False, transient=True) if console.is_terminal else None

    def __enter__(self) -> "Board":
        if self.live:
            self.live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self.live:
            self.live.stop()

    def change(self, job: Job, state: str) -> None:
        self.states[job.name] = state
        summary = job.folder.read_summary()
        steps = f"step {summary.get('steps', 0):,}"
        if state == "failed":
            cause = (summary.get("error") or "no message").splitlines()[-1]
            say(f"failed    {job.name}: {cause} (see {job.folder.log_file})", "red")
        elif self.live:
            self.drawn = 0.0
        elif state == "running":
            say(f"resumed   {job.name} from {steps}" if job.has_begun() else f"started   {job.name}")
        else:
            say(f"{state:<10}{job.name} at {steps}, eval {score(summary.get('eval_return'))}")

    def relay(self, job: Job, warnings: list[str]) -> None:
        """Each is shown once, however many jobs give it."""
        for warning in warnings:
            if warning not in self.relayed:
                self.relayed.add(warning)
                say(f"{job.name}: {warning}", "yellow")

    def refresh(self) -> None:
        if self.live is None or time.monotonic() - self.drawn < 0.5:
            return
        self.drawn = time.monotonic()
        shown = self.jobs
        room = max(3, console.height - 6)
        if len(shown) > room:
            shown = sorted(shown, key=lambda job: list(_STYLES).index(self.states[job.name]))[:room]
        header = ["job", "status", "steps", "return", "eval", "time"]
        counts = ", ".join(f"{count} {state}" for state, count in Counter(self.states.values()).items())
        self.live.update(
            Group(table(header, list(map(self._row, shown)), tuple(header[2:])), Text(counts)), refresh=True
        )

    def _row(self, job: Job) -> list[object]:
        state = self.states[job.name]
        summary = job.folder.read_summary()
        steps = f"{summary.get('steps', 0):,}/{job.request.settings.total_steps:,}"
        returns = score(summary.get("episode_return")), score(summary.get("eval_return"))
        return [job.name, Text(state, _STYLES[state]), steps, *returns, duration(summary.get("seconds", 0))]


def show_ranking(jobs: list[Job]) -> None:
    """Settings by their mean over the seeds that finished, within each env."""
    groups: dict[tuple[str, str], list[Job]] = {}
    for job in jobs:
        label = describe({key: value for key, value in job.varied.items() if key != "seed"})
        groups.setdefault((job.request.settings.env.name, label or job.request.settings.algo["name"]), []).append(job)
    ranked = []
    for (env, label), members in groups.items():
        returns = [job.folder.read_summary()["eval_return"] for job in members if job.is_finished()]
        returns = [each for each in returns if each is not None]  # eval.episodes=0
        mean = statistics.fmean(returns) if returns else None
        spread = statistics.stdev(returns) if len(returns) > 1 else None
        row = [label, f"{len(returns)}/{len(members)}", score(mean), score(spread)]
        ranked.append(((env, mean is None, -(mean or 0)), row))
    header = ["settings", "seeds", "eval return", "std"]
    say("")
    show(table(header, [row for _, row in sorted(ranked)], tuple(header[1:])))
