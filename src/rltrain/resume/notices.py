"""Tells the user where a resume continues, whether it is exact, and what the changed settings do."""

import logging
from typing import Any

from rltrain.algorithms.base import Algorithm
from rltrain.config.keys import ABSENT
from rltrain.resume.changed_settings import ChangedSettings

log = logging.getLogger("rltrain")


def announce_resume(algorithm: Algorithm, changes: ChangedSettings, steps: int, why_inexact: str) -> None:
    if why_inexact:
        log.warning("Continuing from step %s, not bit-exact: %s.", f"{steps:,}", why_inexact)
    else:
        log.info("Continuing from step %s.", f"{steps:,}")
    total = changes.new.total_steps
    for key, (new, old) in changes.found.items():
        change = f"is added, as {new}" if old is ABSENT else f"changes from {old} to {new}"
        line = f"{key} {'is removed' if new is ABSENT else change}."
        name = key.removeprefix("algo.").removesuffix("_schedule").removesuffix("_final").removesuffix("_span")
        if name in algorithm.schedules and algorithm.is_moving(name):
            line += f" At this step, the schedule gives {name}={_scheduled_values(algorithm, steps, total)[name]:.3g}."
        log.info("%s", line)
    for line in changes.restarts.values():
        log.info("%s", line)
    old_total: Any = changes.config["total_steps"]
    if old_total != total:
        before = _scheduled_values(algorithm, steps, old_total)
        now = _scheduled_values(algorithm, steps, total)  # this comes last, to leave the algorithm on the new budget
        moves = [f"{name} is {now[name]:.3g} instead of {old:.3g}" for name, old in before.items() if old != now[name]]
        effect = f"Schedules are spread over the whole budget, so at this step {' and '.join(moves)}."
        effect = effect if moves else "No schedule moves."
        log.info("The budget changes from %s to %s steps. %s", f"{old_total:,}", f"{total:,}", effect)


def _scheduled_values(algorithm: Algorithm, steps: int, total_steps: int) -> dict[str, float]:
    algorithm.advance(steps, total_steps)
    return {name: value.item() for name, (value, _) in algorithm.schedules.items()}
