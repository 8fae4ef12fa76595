"""Whole runs on batched simulators: building, resuming, and every command."""

import re
from pathlib import Path

import pytest
from harness import QUICK, SMALL, assert_resumes_exactly, rows, summary, train

from rltrain.checkpoint.archive import read_plain_entry

TINY = f"{SMALL['a2c']} total_steps=64"


@pytest.mark.parametrize(
    ("env", "banner"),
    [
        ("simulators:Pauses", "× 2 (batched)"),
        ("simulators:Pauses-v0", "× 2 (batched)"),
        ("simulators:any_arguments", "× 2 (batched)"),
        ("simulators:NeverResets", "env.num_envs has no effect while the simulator has 3 envs"),
        ("simulators:one_env", "× 2 (sync)"),
        ("CartPole env.kwargs.sutton_barto_reward=false", "× 2 (sync)"),
        ("CartPole env.backend=batched", "NumPy, resets on the next step, has no state_dict"),
        ("gymnasium:make_vec env.kwargs.id=CartPole-v1", "× 2 (batched)"),
    ],
)
def test_a_simulator_is_known_however_it_is_named(env, banner, cli):
    line = f"{QUICK} {TINY} env={env} run_dir=r"
    assert banner in cli(f"{line} stop_at_step=1").out
    assert cli(line).code == 0 and summary("r")["eval_return"] > 0


@pytest.mark.parametrize(
    "line",
    [
        f"{SMALL['ppo']} env=simulators:Saved network=gru wrappers=mujoco log.info={{height:sum}}",
        f"{SMALL['rainbow']} env=simulators:Saved env.num_envs=2 algo.atoms=5 eval.every=32",
    ],
    ids=["ppo", "rainbow"],
)
def test_with_a_state_dict_a_killed_run_resumes_exactly(line, capsys):
    assert_resumes_exactly(line, capsys, saved=80, killed=128)
    for tag in ("env/Reward/mean", "episode/info/height"):
        assert [row.get(tag) for row in rows("killed")] == [row.get(tag) for row in rows("whole")]


@pytest.mark.parametrize("algo", ["a2c", "dqn"])
def test_a_run_that_stops_just_before_an_idle_step_resumes_exactly(algo):
    line = f"{SMALL[algo]} env=simulators:Pauses env.num_envs=2 algo.horizon=3 total_steps=60"
    train(f"{line} stop_at_step=6 run_dir=r")
    train(f"{line} stop_at_step=40 run_dir=r")
    result = train(f"{line} run_dir=r")
    assert (result["weights_sha256"], result["inexact_resumes"]) == (train(line)["weights_sha256"], [])


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ("Ladders", "the simulator has no state_dict and load_state_dict, so new episodes begin"),
        ("Saved env.kwargs.forgets=steps", "Saved.steps is not as it was saved (state_dict leaves it out)"),
        ("Saved env.kwargs.forgets=age", "led to another observation, so new episodes begin"),
        ("Saved env.replay_actions=false", "env.replay_actions is false, so new episodes begin"),
    ],
)
def test_any_other_resume_says_why_it_is_not_exact(env, reason):
    line = f"{TINY} env=simulators:{env} algo.horizon=34 total_steps=99 run_dir=r"
    train(f"{line} stop_at_step=1")
    (resume,) = train(line)["inexact_resumes"]
    assert reason in resume["reason"]


def test_a_lost_final_observation_is_pointed_out_once(cli):
    result = cli(f"{QUICK} {TINY} env=simulators:Ladders")
    assert result.out.count("keeps no final observation") == 1
    assert "warning" not in cli(f"{QUICK} {TINY} env=simulators:Ladders env.kwargs.final=final_obs").out


def test_a_simulators_log_and_successes_are_logged_by_default():
    train(f"{TINY} env=simulators:Ladders env.num_envs=1 algo.horizon=3 total_steps=3 run_dir=r")
    (row,) = rows("r")
    assert row["env/Reward/mean"] == pytest.approx(row["episode/return"] / 3)
    assert {"episode/success_rate", "eval/success_rate"} <= set(row)


def test_a_singleton_simulator_is_built_once_and_scored_by_its_training_episodes(cli, in_process):
    line = f"{QUICK} {TINY} env=simulators:OnlyOne eval.every=32 log.every=16 total_steps=160"
    assert "add eval.episodes=0" in cli(line).err
    Path("built").unlink()
    line += " eval.episodes=0"
    assert "with a training return of" in cli(f"{line} run_dir=r").out and Path("built").read_text() == "x"

    scores = {}
    for first, second in zip(rows("r")[::2], rows("r")[1::2]):
        total = sum(row["episode/return"] * row["episode/count"] for row in (first, second))
        scores[second["step"]] = second["episode/score"]
        assert second["episode/score"] == pytest.approx(total / (first["episode/count"] + second["episode/count"]))
    assert scores[read_plain_entry(Path("r/checkpoints/best.safetensors"), "steps")] == max(scores.values())
    for command in ("eval r at=best", "check env=simulators:OnlyOne", f"-m {line} seed=0,1"):
        assert cli(command).code == 0, command
    assert "2 trials finished" in cli(f"-m {line} algo.lr='interval(0.1,0.2)' search.trials=2 search.seeds=1").out


def test_an_id_that_registers_wrappers_is_built_once_with_its_envs_and_its_wrappers(cli):
    line = f"{TINY} env=simulators:LikeManiSkill-v0 env.num_envs=3 eval.episodes=0 total_steps=24 run_dir=r"
    train(line)
    assert Path("built").read_text() == "3 "
    assert (rows("r")[-1]["episode/length"], rows("r")[-1]["episode/count"]) == (2, 12)
    assert cli("eval r episodes=2").code == 0 and Path("built").read_text() == "3 2 "


def test_an_episode_that_began_in_an_earlier_evaluation_is_not_counted():
    train(f"{TINY} env=simulators:NeverResets eval.episodes=1 eval.max_steps=2 eval.every=16 run_dir=r")
    train(f"{TINY} env=simulators:NeverResets eval.episodes=3 eval.every=16 run_dir=whole")
    assert {row["eval/length"] for row in rows("whole")} == {3} and max(row["eval/length"] for row in rows("r")) == 2


def test_action_bound_applies_to_a_simulator(cli):
    line = f"{QUICK} {SMALL['sac']} env=simulators:NeverResets total_steps=32"
    assert "or set env.action_bound" in cli(line).err
    assert cli(f"{line} env.action_bound=2").code == 0
    assert "has its bounds already" in cli(f"{line} env=Pendulum env.action_bound=2").err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "Ladders env.kwargs.fault=short",
            "observation.policy has the shape (1, 1), but 2 envs with its space give (2, 1)",
        ),
        ("Ladders env.kwargs.fault=reward", "reward has the shape (1,), but the simulator has 2 envs"),
        ("Undeclared", "declares no autoreset mode"),
        ("Pauses env.backend=sync", "is a batched simulator"),
        ("Ladder env.backend=batched", "is a single env"),
        ("Pauses +wrappers.frame_skip={}", "wrappers.frame_skip cannot wrap a batched simulator"),
        ("Pauses env.max_episode_steps=9", "keeps its own time limit"),
    ],
)
def test_settings_that_a_simulator_cannot_use_are_named(line, message, cli):
    result = cli(f"{QUICK} {TINY} env=simulators:{line}")
    assert result.code == 2 and message in result.err


@pytest.mark.parametrize(
    ("env", "code", "patterns"),
    [
        (
            "Saved",
            0,
            ["torch on cpu, resets in the same step", "resume +ok", "seeding +ok", "success_rate 0.", "16 envs"],
        ),
        ("Saved env.kwargs.forgets=age", 0, ["resume +warning"]),
        ("Ladders", 0, ["final observation +warning", "resume +warning +not exact: the simulator has no state_dict"]),
        ("Ladders env.kwargs.fault=\\'nan\\'", 2, ["NaNs +failed +the reward is not finite at step 1"]),
        ("NeverResets", 0, ["over 3 envs"]),
        ("Pauses", 0, ["resets on the next step", "resume +ok"]),
    ],
)
def test_rltrain_check_tests_a_simulator(env, code, patterns, cli, monkeypatch):
    monkeypatch.setattr("rltrain.envs.batched.checks.MAX_STEPS", 50)
    result = cli(f"check env=simulators:{env}")
    assert result.code == code, result.err
    assert [pattern for pattern in patterns if not re.search(pattern, result.out)] == []
