import re
from pathlib import Path

import pytest
import torch
from harness import QUICK, SMALL, assert_resumes_exactly, needs_mujoco_batch, rows, settings, summary, train
from own_code import Tilts

import rltrain
from rltrain.envs.restore import calls
from rltrain.runs.folder import RunFolder

PPO = f"{SMALL['ppo']} log.every=16"
TILTS = "callbacks.tilts._target_=own_code:Tilts"


def run(line, *callbacks, **keywords):
    return rltrain.train(*f"{QUICK} {PPO} run_dir=r {line}".split(), callbacks=callbacks, **keywords)


class Diary(rltrain.Callback):
    def __init__(self):
        self.entries = []

    def on_start(self, run):
        self.entries.append(("start", run.steps))

    def on_rollout(self, run, rollout):
        self.entries.append(("rollout", run.steps, tuple(rollout.reward.shape)))
        run.log("mine/steps", run.steps)

    def on_evaluation(self, run, row):
        self.entries.append(("evaluation", row["eval/return"]))

    def on_log(self, run, row):
        self.entries.append(("log", row["step"]))
        run.log("mine/double", 2 * row["mine/steps"])

    def on_checkpoint(self, run, path):
        self.entries.append(("checkpoint", path.name, path.exists()))

    def on_end(self, run):
        self.entries.append(("end", str(run.folder), run.total_steps))
        run.log("mine/last", 7)


def test_hooks_come_in_order_and_what_they_log_is_averaged_into_the_row():
    diary = Diary()
    run("env=toy_envs:Counter total_steps=48 log.every=32", callback=diary)
    saved = "checkpoint", "step_0000000048.safetensors", True
    assert diary.entries == [
        ("start", 0),
        *[("rollout", 16, (8, 2, 1)), ("rollout", 32, (8, 2, 1)), ("log", 32)],
        *[("rollout", 48, (8, 2, 1)), saved, ("evaluation", 3), ("log", 48), saved],
        ("end", "r", 48),
    ]
    logged = [(row["mine/steps"], row["mine/double"], row.get("mine/last")) for row in rows("r")]
    assert logged == [(24, 48, None), (48, 96, 7)]


@pytest.mark.parametrize(
    ("env", "answers"),
    [
        ("stateful_envs:Tilted env.backend=sync", 2),
        ("stateful_envs:Tilted env.backend=async threads=2 eval.episodes=0", 2),
        ("own_code:TiltedBatch", 1),
        ("simulators:vector env.kwargs.env=stateful_envs:Tilted env.kwargs.mode=SameStep", 2),
    ],
    ids=["sync", "async", "batched", "vector"],
)
def test_calls_reach_the_envs_and_are_made_again_on_resume(env, answers, capsys):
    line = f"{PPO} env={env} env.reseed_every=20 {TILTS} checkpoint.keep=9"
    if "vector" in env:  # which has no state_dict
        train(f"{line} total_steps=64 run_dir=killed")
    else:
        assert_resumes_exactly(line, capsys, total=160, saved=112, killed=128)
    # 1 at the start, and then a quarter of 1, 2, 3 and 4.
    assert [row["mine/tilt"] for row in rows("killed")[:4]] == [1.25, 1.75, 2.5, 3.5]
    assert rows("killed")[-1]["mine/answers"] == answers


def test_calls_outlast_a_resume_that_must_begin_new_episodes(monkeypatch):
    monkeypatch.setattr("rltrain.envs.restore.history.MAX_ACTIONS", 3)
    line = f"{PPO} env=stateful_envs:Tilted {TILTS} total_steps=64 run_dir=r"
    train(f"{line} stop_at_step=32")
    assert "new episodes begin" in train(line)["inexact_resumes"][0]["reason"]
    assert rows("r")[-1]["mine/tilt"] == 3.5


def test_calls_beyond_the_limit_are_named_by_what_they_changed(monkeypatch):
    monkeypatch.setattr(calls, "MAX_EARLIER_CALLS", 1)
    line = f"{PPO} env=stateful_envs:Tilted env.reseed_every=5 {TILTS} total_steps=96 run_dir=r"
    train(f"{line} stop_at_step=80")
    assert "Tilted.tilt is not as it was saved" in train(line)["inexact_resumes"][0]["reason"]


def test_what_it_changes_in_the_algorithm_is_saved(capsys):
    assert_resumes_exactly(f"{PPO} env=toy_envs:Match callbacks.heat._target_=own_code:Heats", capsys, 112, 64, 80)


@needs_mujoco_batch
def test_a_callback_gets_python_envs_unless_it_declares_that_it_calls_none(capsys):
    class Looks(rltrain.Callback):
        def on_start(self, run):
            self.steps = run.envs.call("get_wrapper_attr", "frame_skip")

    line = "env=HalfCheetah preset=plain total_steps=16 eval.episodes=0"
    looks = Looks()
    run(line, looks)
    assert looks.steps == [5, 5] and "calls_envs = False" in capsys.readouterr().out
    run(f"{line} run_dir=declared", having(calls_envs=False))
    assert RunFolder("declared").read_config()["env"]["backend"] == "native"
    with pytest.raises(RuntimeError, match=r"get_wrapper_attr.*env.backend=sync"):
        run(f"{line} env.backend=native run_dir=other", Looks())


def test_a_run_on_a_native_backend_continues_with_a_callback_that_declares_nothing():
    line = "env=CartPole preset=plain total_steps=32"
    run(f"{line} env.backend=native stop_at_step=16", having())
    assert run(line, having())["inexact_resumes"] == []
    assert RunFolder("r").read_config()["env"]["backend"] == "native"


class Patient(rltrain.Callback):
    """Its state is what it says, not what it holds."""

    rows = 0

    def on_log(self, run, row):
        self.rows += 1
        if self.rows % 3 == 0:
            run.stop()

    def state_dict(self):
        return {"rows": self.rows + 1}

    def load_state_dict(self, state):
        self.rows = state["rows"]


def test_it_stops_the_run_and_only_python_continues_it(cli, capsys):
    line = "env=toy_envs:Counter total_steps=160"
    assert (result := run(line, Patient()))["status"] == "stopped" and result["steps"] == 48
    assert re.search(r"rltrain\.train.*'run_dir=r'", capsys.readouterr().out)
    assert "callback Patient was given to rltrain.train" in cli("resume r").err
    assert run(line, Patient())["steps"] == 80
    assert run(line)["inexact_resumes"] == [{"step": 80, "reason": "the callback Patient is gone"}]


def test_an_error_saves_the_run_and_shows_the_users_frames(cli):
    Path("hooked.py").write_text(
        "import os, rltrain\nclass Mine(rltrain.Callback):\n    def on_log(self, run, row):\n"
        "        if run.steps == 32 and not os.path.exists('mended'):\n            return row['typo']\n"
    )
    result = cli(f"{QUICK} {PPO} env=toy_envs:Counter total_steps=64 callbacks.a._target_=hooked:Mine run_dir=r")
    assert result.code == 1 and re.findall(r'File ".*/(.*)", line (\d+)', result.err) == [("hooked.py", "5")]
    assert "Mine.on_log raised" in result.err and "checkpoint at step 32 is intact" in result.err
    Path("mended").touch()
    assert "Mine.on_log failed at that step" in cli("resume r").out and summary("r")["status"] == "finished"
    assert [row["step"] for row in rows("r")] == [16, 32, 48, 64]


def having(**members):
    return type("Mine", (rltrain.Callback,), members)()


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (Tilts, r"Write Tilts\(\)"),
        (print, "is no callback"),
        (having(on_rollouts=lambda self, run, rollout: None), "would never be called. Did you mean on_rollout?"),
        (having(_on_step=lambda self: True), "_on_step would never be called. The hooks are on_start"),
        (having(on_log=lambda self, row: None), r"should be written as on_log\(self, run, row\)"),
        (having(state_dict=lambda self: {}), "needs both state_dict and load_state_dict"),
        (having(on_start=lambda self, run: run.envs.call("add_tilts")), "no method add_tilts. Did you mean add_tilt?"),
        (having(on_start=lambda self, run: run.envs.call("add_tilt", self)), "an argument of add_tilt is a Mine"),
        (having(on_start=lambda self, run: setattr(run.algorithm, "lr", 0)), "Change it in place"),
        (having(on_start=lambda self, run: run.algorithm.requires_grad_(False)), "cannot be frozen"),
        (having(on_start=lambda self, run: run.log("mine/list", [1, 2])), "takes one number"),
    ],
)
def test_mistakes_are_named(callback, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        run("env=stateful_envs:Tilted total_steps=16", callback)


def test_what_would_have_no_effect_is_said_once(capsys):
    def on_log(self, run, row):
        row["mine"] = run.algorithm.lr.fill_(0)
        return False

    run("env=toy_envs:Counter total_steps=48 algo.lr_schedule=linear", having(on_log=on_log))
    output = capsys.readouterr().out
    assert [output.count(text) for text in ("Call run.stop()", "Call run.log(", "lr_schedule=constant")] == [1, 1, 1]


def test_a_stop_at_a_checkpoint_is_at_that_step_and_a_report_keeps_the_run_apart(cli):
    line = "env=toy_envs:Counter total_steps=48 checkpoint.every=32"
    assert run(line, having(on_checkpoint=lambda self, run, path: run.stop()))["steps"] == 32
    run(f"{line} run_dir=plain seed=1")
    assert 'ppo python_callbacks=["Mine"]' in cli("report r plain x=time").out


def test_a_python_value_that_it_changes_is_not_frozen(generate_code, capsys):
    def on_rollout(self, run, rollout):
        if run.steps > 16:
            vars(run.algorithm)["settings"] = run.algorithm.settings.model_copy(update={"value_coef": run.steps})

    generate_code(lambda graph, _: lambda tensors: graph(*tensors))
    run("env=toy_envs:Counter total_steps=64 compile=true", having(on_rollout=torch.no_grad()(on_rollout)))
    assert "because self.settings.value_coef changes" in capsys.readouterr().out


def test_its_arguments_come_from_the_config(cli):
    assert settings(f"{TILTS} callbacks.tilts=null").callbacks == {}
    train(f"{PPO} env=stateful_envs:Tilted {TILTS} callbacks.tilts.amount=2 total_steps=16 run_dir=r")
    assert rows("r")[0]["mine/tilt"] == 3
    assert "is 2 in this run, not 3" in cli(f"{TILTS} callbacks.tilts.amount=3 run_dir=r").err
    assert "needs a class" in cli("callbacks.tilts.amount=2").err
    assert "unexpected keyword argument 'size'" in cli(f"{TILTS} callbacks.tilts.size=2").err
