"""Killing and continuing."""

import re
import shutil
from unittest.mock import Mock

import pytest
from harness import QUICK, SMALL, STORED, assert_resumes_exactly, needs_mujoco_batch, rows, summary, train

import rltrain
from rltrain.compile.compiler import Compiler
from rltrain.envs.restore import history
from rltrain.errors import RunError
from rltrain.learner.learner import Learner


@pytest.mark.parametrize("backend", ["sync", "async", pytest.param("native", marks=needs_mujoco_batch)])
def test_killed_and_continued_equals_uninterrupted_on_every_backend(backend, capsys):
    assert_resumes_exactly(f"{SMALL['ppo']} env=Hopper env.backend={backend} env.reseed_every=20", capsys)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "line"),
    [
        ("a2c", "env=Pendulum algo.gsde=true network=lstm"),
        ("ppo", "env=LunarLander algo.lr_schedule=adaptive network=gru"),
        ("sil", "env=CartPole"),
        ("dqn", "env=CartPole algo.target_every=30"),
        ("c51", "env=toy_envs:Masked algo.atoms=5"),
        ("rainbow", "env=toy_envs:Strict env.kwargs.observation=nested wrappers.frame_stack.frames=2"),
        ("ddpg", "env=Pendulum algo.noise=ou algo.prioritized=true"),
        ("td3", "env=Hopper algo.n_step=3 wrappers=mujoco"),
        ("sac", "env=Pendulum algo.prioritized=true"),
        ("sac", "env=CartPole"),
        ("iac", "env=toy_envs:Leavers network=gru algo.horizon=1 log.every=16"),
        ("snac", "env=simple_spread"),
        ("seac", "env=simple_spread network=gru env.backend=sync"),
        ("ippo", "env=toy_envs:Neighbours env.kwargs.length=7"),
        ("mappo", "env=simple_spread network=gru env.reseed_every=20"),
    ],
)
def test_killed_and_continued_equals_uninterrupted_for_every_algorithm(algo, line, capsys):
    assert_resumes_exactly(f"{SMALL[algo]} eval.max_steps=10 {line}", capsys)


TINY = f"{SMALL['ppo']} env=CartPole env.backend=sync"


def test_gail_resumes_exactly(cli, capsys):
    train(f"{TINY} total_steps=16 run_dir=teacher")
    cli("eval teacher record=expert")
    assert_resumes_exactly(f"{SMALL['gail']} env=CartPole algo.demonstrations=expert algo.lr_schedule=adaptive", capsys)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native", "sync"])
def test_atari_resumes_exactly_with_sticky_actions_and_reseeding(backend, capsys):
    line = f"{SMALL['dqn']} env=ALE/Breakout-v5 env.backend={backend} env.num_envs=2 network=mlp eval.episodes=1"
    line += " env.reseed_every=100 algo.epsilon_schedule=constant algo.updates_per_step=0.02 eval.deterministic=false"
    assert_resumes_exactly(line, capsys, total=800, saved=640, killed=704)


def test_evaluating_logging_and_the_stored_config_change_no_weight(cli):
    line = f"{SMALL['ppo']} env=Pendulum env.backend=sync total_steps=96 eval.max_steps=10"
    weights = train(f"{line} eval.every=48 run_dir=a")["weights_sha256"]
    assert train(f"{line} eval.every=24 eval.deterministic=false log.every=1")["weights_sha256"] == weights
    assert train(f"{line} seed=1")["weights_sha256"] != weights
    for number, source in enumerate(
        ["--config-path a", "--config-dir a --config-name config", "+experiment=a/config.yaml"]
    ):
        assert cli(f"{source} run_dir=b{number}").code == 0
        assert summary(f"b{number}")["weights_sha256"] == weights


@pytest.mark.parametrize(
    ("line", "change", "reason"),
    [
        ("env=toy_envs:Remembers env.reseed_every=1", "", "led to another observation"),
        ("env.replay_actions=false", "", "env.replay_actions is false"),
        ("env=toy_envs:Counter env.kwargs.length=0 eval.max_steps=2", "", "an episode is longer than"),
        ("env=toy_envs:Counter", "threads=2", "threads was 1, now 2"),
    ],
)
def test_an_inexact_continuation_says_so_in_one_line(line, change, reason, cli, monkeypatch):
    monkeypatch.setattr(history, "MAX_ACTIONS", 10)
    train(f"{SMALL['a2c']} {line} env.backend=sync total_steps=64 stop_at_step=32 run_dir=r")
    result = cli(f"resume r {change}")
    assert result.code == 0 and len(re.findall(f"not bit-exact: .*{reason}", result.out)) == 1


def test_the_remedy_for_a_damaged_replay_costs_the_buffer_once(cli):
    train(f"{SMALL['dqn']} env=CartPole preset=plain total_steps=120 stop_at_step=40 run_dir=r")
    shutil.rmtree("r/checkpoints/replay")
    refusal = cli("resume r")
    remedy = refusal.err.partition("again: rltrain ")[2]
    assert refusal.code == 2
    assert "fills again" in cli(f"{remedy} stop_at_step=80").out
    assert "Continuing from step 80." in cli("resume r").out
    assert [each["step"] for each in summary("r")["inexact_resumes"]] == [40]


def test_another_processor_is_recorded(cli, monkeypatch):
    monkeypatch.setattr("rltrain.resume.conditions.processor_name", lambda: "Old 1")
    train(f"{TINY} total_steps=48 stop_at_step=16 run_dir=r")
    cli("resume r stop_at_step=32")
    monkeypatch.setattr("rltrain.resume.conditions.processor_name", lambda: "New 2")
    cli("resume r")
    (entry,) = summary("r")["inexact_resumes"]
    assert entry["step"] == 32 and re.fullmatch(r"the processor was Old 1 \(.*\), now New 2 \(.*\)", entry["reason"])


def test_a_checkpoint_that_names_no_processor_is_not_blamed_for_that(cli):
    shutil.copytree(STORED / "format_2" / "a2c_lstm", "r")
    assert cli("resume r total_steps=48").code == 0 and "processor" not in str(summary("r")["inexact_resumes"])


def test_a_fallback_to_eager_code_after_the_restore_is_recorded_once(cli, only_tracing, generate_code):
    def fail(*_):
        raise OSError("the linker is gone")

    train(f"{TINY} preset=plain compile=true total_steps=80 checkpoint.every=16 stop_at_step=16 run_dir=r")
    generate_code(fail)
    assert cli("resume r stop_at_step=48").out.count("not bit-exact") == 1
    cli("resume r")  # which is as eager as the run that it continues
    assert summary("r")["inexact_resumes"] == [{"step": 16, "reason": "compiled code fell back to eager code"}]


def test_a_fallback_from_cuda_graphs_after_the_restore_is_recorded(cli, monkeypatch):
    """The compiler stops capturing at the first update, as it does when a capture fails."""
    updates = []
    monkeypatch.setattr(Compiler, "captures", property(lambda _: len(updates) < 2))
    monkeypatch.setattr(Learner, "learn", lambda *_: updates.append(1))
    train(f"{TINY} total_steps=32 stop_at_step=16 run_dir=r")
    cli("resume r")
    assert summary("r")["inexact_resumes"] == [{"step": 16, "reason": "CUDA graphs fell back to plain calls"}]


@pytest.mark.parametrize(("kind", "name"), [("Grows", "history was [1]"), ("GrowsALayer", "head.bias was absent")])
def test_weights_that_could_not_be_opened_stop_the_run_at_its_last_good_checkpoint(kind, name, cli):
    line = f"{QUICK} {TINY} algo.kind=changed_code:{kind} total_steps=160 checkpoint.every=16 run_dir=r"
    result = cli(line)
    assert result.code == 1 and name in result.err and "checkpoint at step 32 is intact" in result.err
    assert rltrain.load("r", trust=True).act([0, 0, 0, 0]) in (0, 1)


def test_a_policy_whose_state_cannot_be_restored_is_refused_by_name(cli):
    train(f"{TINY} algo.kind=changed_code:Staged total_steps=16 run_dir=r")
    for command in ("eval r", "export r trust=true"):
        assert "Staged.stage.action changed in training" in cli(command).err
    with pytest.raises(ValueError, match=r"Staged\.stage\.action"):
        rltrain.load("r", trust=True)
    train(f"{TINY} algo.kind=changed_code:Tallies total_steps=16 run_dir=fine")
    assert rltrain.load("fine", trust=True).act([0, 0, 0, 0]) in (0, 1)


@pytest.mark.parametrize("warmup_steps", [20, 1000])
def test_an_evaluation_that_a_resume_finishes_explores_as_it_would_have(warmup_steps, monkeypatch):
    """Sampled actions depend on ε and on whether the warm-up is over, and a checkpoint holds neither."""
    line = f"{SMALL['dqn']} env=CartPole total_steps=64 eval.deterministic=false eval.episodes=8"
    line += f" algo.warmup_steps={warmup_steps} algo.epsilon=0.5"
    train(f"{line} run_dir=whole")
    with monkeypatch.context() as patch, pytest.raises(RunError):
        patch.setattr("rltrain.evaluation.scorer.Scorer.evaluate", Mock(side_effect=RunError("the env failed.")))
        train(f"{line} run_dir=resumed")
    train(f"{line} run_dir=resumed")
    assert rows("resumed")[-1]["eval/return"] == rows("whole")[-1]["eval/return"]
