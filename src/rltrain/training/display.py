"""A run's banner and progress: a bar on a terminal, plain lines in a pipe."""

import logging
import time
from collections import deque

from rich.progress import BarColumn, Progress, TextColumn

from rltrain.algorithms.base import Algorithm
from rltrain.engine.ranks import Ranks
from rltrain.runs.folder import RunFolder
from rltrain.system.terminal import console, duration, score
from rltrain.training.plan import Plan

log = logging.getLogger("rltrain")

SECONDS_BETWEEN_LINES = 30


def announce(plan: Plan, algorithm: Algorithm, folder: RunFolder, ranks: Ranks) -> None:
    settings = plan.settings
    network = plan.settings.network
    size = sum(optimizer.weights.numel() for optimizer in algorithm.optimizers)
    layers = [network.encoder, "-".join(map(str, network.hidden or [])), network.activation or ""]
    layers += [f"+ {network.memory.cell} {network.memory.size}"] if network.memory else []
    mode = [f"{plan.threads} thread{'s' * (plan.threads > 1)}", "compiled" if settings.compile else "eager"]
    budget = f"seed {settings.seed}, {settings.total_steps:,} steps"
    name = plan.algo.name + (f" ({extensions})" if (extensions := ", ".join(plan.algo.extensions())) else "")
    lines = {
        "algorithm": f"{name}, preset {settings.preset}, {budget}",
        "env": f"{settings.env.id} × {plan.num_envs} ({settings.env.backend}), {plan.spaces.describe()}",
        "reads": plan.spaces.describe_kinds(),
        "wrappers": ", ".join(settings.wrappers) or "none",
        "network": f"{' '.join(filter(None, layers))}, {size:,} parameters",
        "device": ", ".join([str(plan.device), *mode] + [f"{ranks.count} ranks"] * (ranks.count > 1)),
        "folder": str(folder.path),
    }
    for label, text in lines.items():
        if text:
            log.info("%-10s%s", label, text)


class Display:
    def __init__(self, total_steps: int) -> None:
        self.total_steps = total_steps
        self.last_line = time.monotonic()
        self.recent: deque[tuple[float, int]] = deque(maxlen=40)
        self.has_begun = False
        self.episode_return: float | None = None
        columns = BarColumn(bar_width=None), TextColumn("{task.description}", markup=False)
        disabled = not console.is_terminal
        self.bar = Progress(*columns, console=console, transient=True, refresh_per_second=2, disable=disabled)
        self.task = self.bar.add_task("starting", total=total_steps)
        if not disabled:
            self.bar.start()

    def close(self) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def progress(self, steps: int) -> None:
        now = time.monotonic()
        if self.has_begun:  # the first update includes compiling, which says nothing of the time left
            self.recent.append((now, steps))
        self.has_begun = True
        self.bar.update(self.task, completed=steps, description=self._status(steps))
        if self.bar.disable and now - self.last_line > SECONDS_BETWEEN_LINES:
            self._line(self._status(steps))

    def evaluated(self, steps: int, row: dict[str, float]) -> None:
        result = f"eval {score(row['eval/return'])} ± {score(row['eval/return_std'])}"
        self._line(f"{self._status(steps)}  {result}" if self.bar.disable else f"{self._count(steps)}  {result}")

    def _line(self, text: str) -> None:
        self.last_line = time.monotonic()
        log.info("%s", text)

    def _count(self, steps: int) -> str:
        total = f"{self.total_steps:,}"
        return f"step {steps:>{len(total)},}/{total}"

    def _status(self, steps: int) -> str:
        text = f"{self._count(steps)}  return {score(self.episode_return)}"
        if len(self.recent) > 1 and self.recent[-1][1] > self.recent[0][1]:
            rate = (self.recent[-1][1] - self.recent[0][1]) / (self.recent[-1][0] - self.recent[0][0])
            text += f"  {rate:,.0f} steps/s  {duration(max(0, self.total_steps - steps) / rate)} left"
        return text
