"""Films a simulator's first env while the simulator runs, so that a video needs no further simulator."""

import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.envs.mp4 import Mp4Writer, as_rgb
from rltrain.envs.wrappers.layers import attribute
from rltrain.errors import InputError
from rltrain.system.global_random import get_states, set_states
from rltrain.system.tracebacks import describe_error


def render_first_env(env: Any) -> np.ndarray:
    """Return one frame. `render()` may give a single image, or one for each env, in NumPy or in torch."""
    if not (render := attribute(env, "render")):
        raise InputError("it has no render()")
    states = get_states()  # a renderer's random numbers must not change the run
    try:
        image = render()
    except (Exception, SystemExit) as error:
        raise InputError(f"render() raised{describe_error(error)}") from error
    finally:
        set_states(states)
    if isinstance(image, list | tuple) or getattr(image, "ndim", 0) == 4:
        image = next(iter(image), None)
    return as_rgb(image.numpy(force=True) if hasattr(image, "numpy") else image)


def _discard(writer: Mp4Writer) -> None:
    with suppress(InputError):  # the encoder must end first, or it would complain that its folder is gone
        writer.close()
    shutil.rmtree(writer.path.parent, ignore_errors=True)


class Film:
    """It ends with the first episode that it shows from the start, or after `most_steps`.

    A failure of the renderer or the encoder ends only the film, and `result` then raises it.
    """

    def __init__(self, env: Any, most_steps: int | None) -> None:
        self.env = env
        self.most_steps = most_steps
        self.steps = 0
        self.has_episode_start = False
        self.is_finished = False
        self.error: InputError | None = None
        self.writer = Mp4Writer(Path(tempfile.mkdtemp(), "draft.mp4"), env)
        weakref.finalize(self, _discard, self.writer)

    def before_step(self, starts_episode: bool) -> None:
        self.has_episode_start |= starts_episode
        self._add_frame()

    def after_step(self, ends_episode: bool, was_reset: bool) -> None:
        """`was_reset` says that an env whose episode has ended shows the next one already."""
        self.steps += 1
        if ends_episode and not was_reset:
            self._add_frame()
        self.is_finished |= (ends_episode and self.has_episode_start) or self.steps == self.most_steps

    def _add_frame(self) -> None:
        try:
            if not self.is_finished:
                self.writer.add(render_first_env(self.env))
        except InputError as error:
            self.error = error
            self.is_finished = True

    def result(self) -> bytes:
        """End the film, and return it as an MP4 file."""
        self.is_finished = True
        self.writer.close()
        if self.error:
            raise self.error
        return self.writer.path.read_bytes()
