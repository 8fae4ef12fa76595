"""Videos of batched simulators."""

from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from harness import QUICK, SMALL, rows, train

TINY = f"{SMALL['a2c']} total_steps=64"


def shades(path):
    """Return the brightness of each frame, in the steps of 50 that the simulators paint."""
    reader = imageio_ffmpeg.read_frames(str(path))
    next(reader)
    return [round(np.frombuffer(frame, np.uint8).mean() / 50) for frame in reader]


@pytest.mark.parametrize(
    ("mode", "form", "expected"),
    [("SameStep", "tensors", [0, 1, 2]), ("Disabled", "one", [0, 1, 2, 3]), ("NextStep", "list", [0, 1, 2, 3])],
)
def test_the_first_envs_first_episode_is_filmed(mode, form, expected, cli):
    train(f"{TINY} env=simulators:Clocks env.kwargs={{mode:{mode},form:{form}}} eval.video=true run_dir=r")
    assert cli("eval r video=true episodes=6").code == 0
    assert [shades(path) for path in Path("r/videos").iterdir()] == [expected] * 2
    assert Path("built").read_text().split()[:2] == ["None", "rgb_array"]


def test_a_capped_episode_is_filmed_up_to_the_cap(cli):
    train(f"{TINY} env=simulators:Clocks run_dir=r")
    assert cli("eval r video=true max_steps=1 out=short.csv").code == 0
    assert shades("short.mp4") == [0, 1]


@pytest.mark.parametrize("episodes", [0, 2])
def test_filming_changes_no_result_and_builds_no_further_simulator(episodes):
    line = f"{TINY} env=simulators:Clocks eval.episodes={episodes} eval.every=32"
    found = []
    for video in (False, True):
        weights = train(f"{line} eval.video={video} run_dir={video}_run")["weights_sha256"]
        scores = [(row["episode/return"], row.get("eval/return")) for row in rows(f"{video}_run")]
        found.append((weights, scores, len(Path("built").read_text().split())))
        Path("built").unlink()
    assert found[0] == found[1]


def test_a_singleton_is_filmed_while_it_trains_and_by_eval(cli):
    train(f"{TINY} env=simulators:Clocks eval.episodes=0 eval.every=32 eval.video=true run_dir=r")
    # After 16 steps, the first env is one step into an episode. The film continues through the next whole one.
    videos = {path.name: shades(path) for path in Path("r/videos").iterdir()}
    assert videos == {"step_0000000000.mp4": [0, 1, 2], "step_0000000032.mp4": [1, 2, 0, 1, 2]}
    assert cli("eval r video=true").code == 0
    assert Path("built").read_text().split() == ["rgb_array"] * 2


def test_a_renderer_that_fails_later_costs_only_the_video(cli):
    result = cli(f"{QUICK} {TINY} env=simulators:Clocks env.kwargs.fails_at=2 eval.video=true run_dir=r")
    assert result.code == 0 and "No video at step 64: RuntimeError: no canvas" in result.out
    result = cli("eval r video=true")
    assert result.code == 2 and "no canvas" in result.err and not list(Path("r/videos").iterdir())


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("Ladders", "cannot film simulators:Ladders (it has no render())"),
        ("any_arguments", "cannot film simulators:any_arguments (NotImplementedError"),
        ("Ladder eval.episodes=0", "eval.video needs evaluations"),
    ],
)
def test_what_cannot_be_filmed_is_refused_before_training(env, message, cli):
    result = cli(f"{QUICK} {TINY} env=simulators:{env} eval.video=true")
    assert result.code == 2 and message in result.err
