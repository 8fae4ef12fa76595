"""Lets evaluation's episodes end by themselves, and stops those of an env that never ends."""

import logging
from collections.abc import Callable

from rltrain.envs.vector import Episode
from rltrain.progress import Progress

log = logging.getLogger("rltrain")

# An episode that lasts this long counts as endless. It allows for a day in seconds, or a year in five-minute steps.
PATIENCE = 120_000


def has_fixed_cap(cap: int | None, max_steps: int | None) -> bool:
    """Whether the env has a time limit, so that its factory has no `cap`, or the user has chosen one."""
    return cap is None or max_steps is not None


def play_to_the_end(
    play: Callable[[int | None, bool], list[Episode]], cap: int | None, max_steps: int | None, progress: Progress
) -> tuple[list[Episode], int | None]:
    """Return the episodes and the cap that they were played under, and note in `progress` what they have shown.

    `play` takes a cap on an episode's steps, and whether to give up at the first episode that reaches it.
    """
    if has_fixed_cap(cap, max_steps):
        return play(cap, False), cap
    cap = progress.step_cap
    episodes = play(cap, False)
    if progress.has_endless_episodes or all(episode.length < cap for episode in episodes):
        return episodes, cap
    patience = max(PATIENCE, 2 * cap)
    log.info(
        "An evaluation episode has lasted %s steps, so it gets up to %s to end. eval.max_steps sets a fixed cap.",
        f"{cap:,}",
        f"{patience:,}",
    )
    longer = play(patience, True)
    if any(episode.length >= patience for episode in longer):
        progress.has_endless_episodes = True
        return episodes, cap
    progress.make_room_for(longer)
    return longer, patience
