"""Lets evaluation's episodes end by themselves, and stops those of an env that never ends."""

import logging
from collections.abc import Callable

from rltrain.envs.vector import Episode
from rltrain.progress import Progress

log = logging.getLogger("rltrain")

# An episode that lasts this long counts as endless. It allows for a day in seconds, or a year in five-minute steps.
ENDLESS_STEPS = 120_000


def has_fixed_cap(cap: int | None, max_steps: int | None) -> bool:
    """Return whether the cap never changes: the env has its own time limit (`cap` is None), or the user set one."""
    return cap is None or max_steps is not None


def play_to_the_end(
    play: Callable[[int | None, int | None], list[Episode]], cap: int | None, max_steps: int | None, progress: Progress
) -> tuple[list[Episode], int | None]:
    """Return the episodes and the cap that they were played under, and record their lengths in `progress`.

    `play` takes a cap on an episode's steps, and an episode length at which to give up the whole evaluation.
    """
    if has_fixed_cap(cap, max_steps):
        return play(cap, None), cap
    cap = progress.step_cap
    episodes = play(cap, None)
    if progress.has_endless_episodes or all(episode.length < cap for episode in episodes):
        return episodes, cap
    long_cap = max(ENDLESS_STEPS, 2 * cap)
    log.info(
        "An evaluation episode has lasted %s steps, so it gets up to %s to end. eval.max_steps sets a fixed cap.",
        f"{cap:,}",
        f"{long_cap:,}",
    )
    longer = play(long_cap, long_cap)
    if any(episode.length >= long_cap for episode in longer):
        progress.has_endless_episodes = True
        return episodes, cap
    progress.make_room_for(longer)
    return longer, long_cap
