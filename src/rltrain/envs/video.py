"""Records an episode of a single env in a worker process, so that a crash of the renderer cannot end the run."""

import copy
import os
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rltrain.envs.adapters.base import Adapter, AdapterStep, AdapterWrapper, Options
from rltrain.envs.backends.sync import SyncEnvs
from rltrain.envs.backends.workers import AsyncEnvs
from rltrain.envs.factory import EnvFactory
from rltrain.envs.mp4 import Mp4Writer, as_rgb
from rltrain.envs.scripts.script import Script
from rltrain.errors import InputError, RunError
from rltrain.spaces.agents import Spaces


def has_display() -> bool:
    return sys.platform == "darwin" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


class _FrameWriter(AdapterWrapper):
    """Writes the frames of the env's first episode to a video file."""

    def __init__(self, inner: Adapter, path: Path) -> None:
        super().__init__(inner)
        self.writer = Mp4Writer(path, self.env)
        self.finished = False

    def reset(self, seed: int | None, options: Options = None) -> tuple[list[Any], list[Any]]:
        result = self.inner.reset(seed, options)
        self._add_frame()
        return result

    def step(self, actions: list[Any]) -> AdapterStep:
        step = self.inner.step(actions)
        self._add_frame()
        if step.over and not self.finished:
            self.finished = True
            self.writer.close()
        return step

    def _add_frame(self) -> None:
        if not self.finished:
            self.writer.add(as_rgb(self.env.render()))


def _build_recorded(
    path: Path, variables: dict[str, str], factory: EnvFactory, spaces: Spaces, indices: range
) -> SyncEnvs:
    os.environ.update(variables)
    envs = SyncEnvs(factory, spaces, indices, render_mode="rgb_array")
    envs.copies[0].adapter = _FrameWriter(envs.copies[0].adapter, path)
    return envs


class VideoRecorder:
    """The constructor finds a renderer that works on this machine, or raises an error that says what to install."""

    def __init__(self, factory: EnvFactory, spaces: Spaces, timeout: float) -> None:
        self.factory = replace(factory, num_envs=1)
        self.spaces = spaces
        self.timeout = timeout
        self.script = factory.script
        uses_mujoco = "mujoco" in sys.modules
        is_headless = uses_mujoco and not has_display() and "MUJOCO_GL" not in os.environ
        for gl_backend in ["egl", "osmesa"] if is_headless else [None]:
            self.variables = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}
            self.variables |= {"MUJOCO_GL": gl_backend, "PYOPENGL_PLATFORM": gl_backend} if gl_backend else {}
            try:
                with tempfile.TemporaryDirectory() as folder, closing(self.envs(Path(folder, "trial.mp4"))) as envs:
                    envs.reset(0)
                return
            except (InputError, RunError) as error:
                cause = str(error).removesuffix("Check env.kwargs.").strip(". \n").splitlines()[-1]
        remedy = (
            "With no display, MuJoCo needs EGL or OSMesa: `apt-get install libosmesa6`."
            if uses_mujoco and "render_mode" not in cause
            else "The env must take render_mode='rgb_array' and return an RGB array from render()."
        )
        raise InputError(f"cannot film {factory.id} ({cause}). {remedy}")

    def with_players(self, players: tuple[Script, ...]) -> "VideoRecorder":
        """Return a recorder whose game can seat these scripts."""
        recorder = copy.copy(self)
        recorder.factory = replace(self.factory, players=players)
        return recorder

    def envs(self, path: Path) -> AsyncEnvs:
        """Return a batch of one env, whose first episode is written to `path`."""
        build = partial(_build_recorded, path.resolve(), self.variables)
        return AsyncEnvs(self.factory, self.spaces, 1, 1, self.timeout, build, silent=True)
