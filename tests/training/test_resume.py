"""Killing and continuing."""

import re

import pytest
from harness import (
    SMALL,
    assert_resumes_exactly,
    summary,
    train,
)

from rltrain.envs import history


@pytest.mark.parametrize("backend", ["sync", "async", "native"])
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
