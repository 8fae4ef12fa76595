"""Recording videos."""

from dataclasses import replace
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from harness import QUICK, SMALL, Parts, train

from rltrain.envs.building.construction import build_env


def frames_of(path):
    reader = imageio_ffmpeg.read_frames(str(path))
    next(reader)
    return [np.frombuffer(frame, np.uint8).mean() for frame in reader]


def test_video_needs_no_display(cli):
    train(f"{SMALL['a2c']} env=toy_envs:Painter total_steps=16 eval.video=true run_dir=r")
    assert cli("eval r video=true").code == 0
    for name in ("step_0000000016", "eval_step_16"):
        assert frames_of(f"r/videos/{name}.mp4") == pytest.approx(range(0, 200, 20), abs=4)


@pytest.mark.slow
def test_mujoco_video_is_playable_or_names_the_fix_at_start_up(cli):
    result = cli(f"{QUICK} {SMALL['a2c']} env=Hopper total_steps=16 eval.max_steps=3 eval.video=true run_dir=r")
    if result.code:
        assert "libosmesa6" in result.err and not Path("r").exists()
    else:
        assert len(frames_of("r/videos/step_0000000016.mp4")) == 4


def test_the_camera_follows_a_runner_unless_another_is_chosen():
    for kwargs, camera in (({}, 0), ({"camera_id": -1}, -1)):
        env = build_env(replace(Parts("env=HalfCheetah").plan.source.factory, kwargs=kwargs), "rgb_array").env
        assert env.unwrapped.mujoco_renderer.camera_id == camera


@pytest.mark.slow
def test_a_renderers_crash_never_ends_training(cli):
    line = f"{QUICK} {SMALL['a2c']} total_steps=16 eval.video=true run_dir=r"
    assert "render_mode='rgb_array'" in cli(f"{line} env=toy_envs:Counter").err
    result = cli(f"{line} env=toy_envs:Painter env.kwargs.crash_after=4")
    assert result.code == 0 and "No video at step 16" in result.out and not list(Path("r/videos").iterdir())
