"""Saves a run's videos, and films a simulator that has no evaluations while it trains."""

import logging
from collections.abc import Callable

from rltrain.envs.batched.filming import Film
from rltrain.envs.batched.vector import BatchedEnvs
from rltrain.errors import InputError, RunError
from rltrain.runs.files import write_atomically
from rltrain.runs.folder import RunFolder

log = logging.getLogger("rltrain")

# Rendering slows training, so a film of it is cut at this many steps.
MOST_TRAINING_STEPS = 2000


def save_video(folder: RunFolder, step: int, make: Callable[[], bytes]) -> None:
    """Write the video that `make` returns. If it fails, the run continues with a warning."""
    path = folder.path / "videos" / f"step_{step:010d}.mp4"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        write_atomically(path, make())
    except (InputError, RunError) as error:
        log.warning("No video at step %s: %s", f"{step:,}", str(error).splitlines()[-1])


class TrainingVideos:
    def __init__(self, envs: BatchedEnvs, folder: RunFolder) -> None:
        self.envs = envs
        self.folder = folder
        self.film: Film | None = None
        self.step = 0

    def begin(self, step: int) -> None:
        """Start a film, unless the previous one is still running."""
        self.save_if_finished()
        if self.film is None:
            self.film = self.envs.start_film(MOST_TRAINING_STEPS)
            self.step = step

    def save_if_finished(self) -> None:
        if self.film and self.film.is_finished:
            self.close()

    def close(self) -> None:
        film, self.film = self.film, None
        if film and (film.steps or film.error):
            save_video(self.folder, self.step, film.result)
