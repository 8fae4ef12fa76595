"""check, list, eval and export."""

import csv
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import onnxruntime
import pytest
from harness import QUICK, SMALL, Parts, summary, train
from toy_envs import SPACES, Leavers

import rltrain
from rltrain.config.sources import shipped_names
from rltrain.export import raw_policy


def table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("env", "code", "patterns"),
    [
        ("CartPole", 0, ["API +ok", "resume +ok", r"random policy +return 2\d", "a2c, c51, dqn", r"[\d,]+ steps/s"]),
        ("toy_envs:Counter env.kwargs.in_place=true", 0, ["arrays +warning"]),
        ("toy_envs:Counter env.kwargs.length=0", 0, ["episodes +warning"]),
        ("toy_envs:Faulty env.kwargs.fault=\\'nan\\'", 2, ["NaNs +failed +observation holds nan at step 37"]),
        ("toy_envs:Unseeded", 2, ["seeding +failed", "resume +warning"]),
        ("toy_envs:Remembers", 0, ["seeding +ok", "resume +warning"]),
        ("toy_envs:Sloppy", 0, ["dtypes +warning.*float64, not float32", "bounds +warning.*holds 2"]),
        ("toy_envs:Masked", 0, ["with action masks", "resume +ok"]),
        ("toy_envs:Leavers", 0, ["API +ok +passes PettingZoo", "resume +ok", "return 3 ± 0", "mappo"]),
        ("toy_envs:OldGym", 2, ["old Gym API"]),
    ],
)
def test_check(env, code, patterns, cli, monkeypatch):
    monkeypatch.setattr("rltrain.envs.checks.MAX_STEPS", 1000)
    result = cli(f"check env={env}")
    assert result.code == code and not list(Path().iterdir())
    assert [pattern for pattern in patterns if not re.search(pattern, result.out + result.err)] == []


def test_list(cli):
    text = cli("list").out
    assert all(name in text for group in ("algo", "env", "network", "wrappers") for name in shipped_names(group))
    assert re.search("td3 .*bounded Box actions", text) and "Qbert" in cli("list games").out


def test_eval_writes_each_episode_on_fresh_seeds(cli):
    train(f"{SMALL['ppo']} env=Pendulum env.max_episode_steps=20 total_steps=32 checkpoint.every=16 run_dir=r")
    out = cli("eval r episodes=5 out=a.csv").out
    returns = [float(row["return"]) for row in table("a.csv")]
    assert len(set(returns)) == 5 and re.search(rf"return +{np.mean(returns):.1f} +{np.std(returns, ddof=1):.1f}", out)
    cli("eval r")
    assert np.mean([float(row["return"]) for row in table("r/eval/step_32.csv")]) != summary("r")["eval_return"]
    for number, option in enumerate(["seed=1", "at=16", "deterministic=false", "env.kwargs.g=2", "at=latest"]):
        assert cli(f"eval r episodes=5 {option} out={number}.csv").code == 0
        assert (table(f"{number}.csv") == table("a.csv")) == (option == "at=latest")
    assert "Did you mean episodes" in cli("eval r episode=5").err and "video=true" in cli("eval r render=true").err


def test_eval_scores_each_agent_and_refuses_an_env_that_does_not_fit(cli):
    train(f"{SMALL['mappo']} network=gru env=toy_envs:Leavers total_steps=16 run_dir=r")
    cli("eval r out=a.csv")
    assert list(table("a.csv")[0].values()) == ["0", "3.0", "6.0", "2.0", "4.0", "4"]
    assert "was trained on" in cli("eval r env.kwargs.continuous=true").err


def frames_of(path):
    reader = imageio_ffmpeg.read_frames(str(path))
    next(reader)
    return [np.frombuffer(frame, np.uint8).mean() for frame in reader]


def test_video_needs_no_display(cli):
    train(f"{SMALL['a2c']} env=toy_envs:Painter total_steps=16 eval.video=true run_dir=r")
    assert cli("eval r video=true").code == 0
    for name in ("step_0000000016", "eval_step_16"):
        assert frames_of(f"r/videos/{name}.mp4") == pytest.approx(range(0, 200, 20), abs=4)


def test_mujoco_video_is_playable_or_names_the_fix_at_start_up(cli):
    result = cli(f"{QUICK} {SMALL['a2c']} env=Hopper total_steps=16 eval.max_steps=3 eval.video=true run_dir=r")
    if result.code:
        assert "libosmesa6" in result.err and not Path("r").exists()
    else:
        assert len(frames_of("r/videos/step_0000000016.mp4")) == 4


def test_the_camera_follows_a_runner_unless_another_is_chosen():
    for kwargs, camera in (({}, 0), ({"camera_id": -1}, -1)):
        env = replace(Parts("env=HalfCheetah").plan.factory, kwargs=kwargs).build("rgb_array").env
        assert env.unwrapped.mujoco_renderer.camera_id == camera


def test_a_renderers_crash_never_ends_training(cli):
    line = f"{QUICK} {SMALL['a2c']} total_steps=16 eval.video=true run_dir=r"
    assert "render_mode='rgb_array'" in cli(f"{line} env=toy_envs:Counter").err
    result = cli(f"{line} env=toy_envs:Painter env.kwargs.crash_after=4")
    assert result.code == 0 and "No video at step 16" in result.out and not list(Path("r/videos").iterdir())


STRICT = "env=toy_envs:Strict env.kwargs.action="
EXPORTS = {
    "a2c": f"{STRICT}multi env.kwargs.observation=nested",
    "ppo": f"{STRICT}box env.kwargs.observation=box wrappers=mujoco algo.squash=true algo.gsde=true",
    "sil": f"{STRICT}binary env.kwargs.observation=multi",
    "gail": f"{STRICT}matrix algo.demonstrations=shown",
    "dqn": f"{STRICT}offset",
    "c51": "env=toy_envs:Masked",
    "rainbow": f"{STRICT}offset env.kwargs.observation=chw",
    "ddpg": f"{STRICT}box algo.noise=ou",
    "td3": f"{STRICT}box env.kwargs.observation=hwc",
    "sac": f"{STRICT}box env.kwargs.observation=matrix",
    "iac": "env=toy_envs:Leavers env.kwargs.continuous=true",
    "snac": "env=toy_envs:Leavers network=lstm",
    "seac": "env=toy_envs:Leavers network=gru env.kwargs.continuous=true",
    "ippo": "env=toy_envs:Leavers",
    "mappo": "env=toy_envs:Leavers network=gru algo.critic=state",
}


def as_feeds(name, value, types):
    if isinstance(value, dict | tuple):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: each for part, inner in parts for key, each in as_feeds(f"{name}.{part}", inner, types).items()}
    name = name.removeprefix("observation.") if name.endswith("action_mask") else name
    return {name: np.asarray(value, types[name])[None]}


@pytest.mark.parametrize("algo", shipped_names("algo"))
def test_the_exported_file_gives_the_checkpoints_actions(algo, cli):
    if algo == "gail":
        train(f"{SMALL['a2c']} {STRICT}matrix total_steps=16 run_dir=teacher")
        cli("eval teacher record=shown")
    train(f"{SMALL[algo]} {EXPORTS[algo]} env.backend=sync total_steps=48 algo.lr=0.01 run_dir=r")
    result = cli("export r out=p.onnx")
    assert (result.code, result.err) == (0, "") and "No env wrappers are needed" in result.out

    session, policy = onnxruntime.InferenceSession("p.onnx"), rltrain.load("r")
    spaces, outputs = policy._spaces, [each.name for each in session.get_outputs()]
    types = {each.name: {"float": "float32"}.get(each.type[7:-1], each.type[7:-1]) for each in session.get_inputs()}
    state = {
        each.name: np.zeros((1, *each.shape[1:]), "f")
        for each in session.get_inputs()
        if each.name.startswith("state.")
    }
    prefixes = [""] if spaces.layout == "single" else ["a.", "b."]
    for space in spaces.observation_spaces:
        space.seed(0)
    for step in range(100):
        seen = [space.sample() for space in spaces.observation_spaces]
        if step % 10 == 0 and algo == "ppo":
            seen = [1e9 * seen[0]]
        feeds = {
            name: each
            for pair in zip(prefixes, seen)
            for name, each in as_feeds(f"{pair[0]}observation", pair[1], types).items()
        }
        found = dict(zip(outputs, session.run(None, feeds | state)))
        state = {name: found[f"next_{name}"] for name in state}
        expected = spaces.split(policy.act(seen[0] if len(seen) == 1 else dict(zip(Leavers.possible_agents, seen))))
        for prefix, space, action in zip(prefixes, spaces.action_spaces, expected):
            np.testing.assert_allclose(found[f"{prefix}action"][0], action, atol=1e-5)
            assert space.contains(found[f"{prefix}action"][0])


def test_an_export_runs_without_rltrain_and_names_the_wrappers_left_to_apply(cli):
    train(
        f"{SMALL['dqn']} {STRICT}offset env.kwargs.observation=box wrappers.frame_stack.frames=2 "
        "total_steps=16 run_dir=r"
    )
    assert "must still apply these env wrappers, in order: frame_stack(frames=2)" in cli("export r").out
    code = (
        "import sys; sys.modules['rltrain'] = sys.modules['torch'] = None; import numpy, onnxruntime; "
        "print(*onnxruntime.InferenceSession('r/policy.onnx').run(None, {'observation': numpy.ones((3, 2, 2))})[0])"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.split() == [str(rltrain.load("r").act(np.ones((2, 2))))] * 3


def test_an_export_that_disagrees_is_not_written(cli, monkeypatch):
    train(f"{SMALL['a2c']} {STRICT}box total_steps=16 run_dir=r")
    decode = raw_policy._decode
    monkeypatch.setattr(raw_policy, "_decode", lambda *inputs: decode(*inputs) + 0.01)
    result = cli("export r")
    assert result.code == 1 and "disagrees" in result.err and not Path("r/policy.onnx").exists()


def test_other_peoples_runs_import_nothing_that_they_name(cli):
    Path("their_code.py").write_text("from toy_envs import Strict, Doubled\nfrom toy_networks import Small\n")
    line = f"{SMALL['a2c']} env=their_code:Strict wrappers.theirs._target_=their_code:Doubled total_steps=16"
    train(f"{line} run_dir=runs/plain")
    train(f"{line} network=their_code:Small run_dir=runs/custom")
    del sys.modules["their_code"]
    assert SPACES["offset"]().contains(rltrain.load("runs/plain").act(0))
    assert cli("export runs/plain").code == cli("report runs").code == 0
    assert "trust=true" in cli("export runs/custom").err and "their_code" not in sys.modules
    assert cli("export runs/custom trust=true").code == 0


def test_out_may_be_a_folder_and_a_report_follows_links(cli):
    train(f"{SMALL['a2c']} total_steps=16 run_dir=r")
    assert cli("eval r out=. env.backend=auto").code == 0 and Path("step_16.csv").exists()
    Path("chosen").mkdir()
    Path("chosen/link").symlink_to("../r")
    Path("chosen/loop").symlink_to(".")
    assert cli("report chosen").code == 0 and Path("report/runs.csv").read_text().count("finished") == 1
