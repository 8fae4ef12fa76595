"""`eval.seed`, `eval.options` and `eval.baselines`"""

from pathlib import Path

import numpy as np
import policy_envs
import pytest
from harness import SMALL, assert_resumes_exactly, rows, train
from policy_envs import Counts, Market, trader

import rltrain

LINE = f"{SMALL['ppo']} env=policy_envs:Market total_steps=48 eval.every=16 eval.episodes=4 eval.deterministic=true"


def logged(folder, tag):
    return [row[tag] for row in rows(folder) if tag in row]


def test_every_evaluation_of_every_run_plays_the_same_episodes():
    frozen = f"{LINE} algo.lr=1e-30 wrappers=none"
    train(f"{frozen} run_dir=a")
    (score,) = set(logged("a", "eval/return"))
    train(f"{LINE} seed=5 env.num_envs=3 eval.baselines=[a,policy_envs:trader] run_dir=b")
    train(f"{LINE} eval.baselines=policy_envs:trader run_dir=c")
    train(f"{LINE} eval.baselines=policy_envs:trader eval.seed=1 run_dir=d")
    assert logged("b", "baseline/a/return") == pytest.approx([score] * len(logged("b", "eval/return")))
    b, c, d = (logged(folder, "baseline/trader/return")[0] for folder in "bcd")
    assert b == c != d and logged("b", "baseline/random/return")[0] == logged("c", "baseline/random/return")[0]


def test_scenarios_come_from_a_file_that_the_run_no_longer_needs(cli):
    def by_hand(day):
        env = Market()
        observation, _ = env.reset(options={"day": day})
        total, is_over = 0, False
        while not is_over:
            observation, reward, is_over, _, _ = env.step(np.clip([trader(observation.copy())], -3e5, 7e5))
            total += reward
        return total

    Path("my days.yaml").write_text("- day: 1\n- day: 2\n- {day: 3}\n")
    out = cli(f"{LINE} 'eval.options=my days.yaml' eval.baselines=[policy_envs:trader] run_dir=r stop_at_step=16").out
    Path("my days.yaml").unlink()
    assert cli("resume r").code == 0 and logged("r", "eval/count") == [3, 3, 3]
    expected = np.mean([by_hand(day) for day in (1, 2, 3)])
    assert logged("r", "baseline/trader/return") == pytest.approx([expected] * 3)
    assert "  trader " in out and "  random " in out and "each scenario" in out
    assert "3 scenarios" in cli("eval r").out


def test_baselines_are_played_once_and_change_no_weights(capsys, monkeypatch):
    plain = train(f"{LINE} run_dir=plain")
    resets = []
    monkeypatch.setattr(Counts, "reset", lambda self: resets.append(vars(self).update(steps=0)))
    line = f"{LINE} env.backend=sync eval.baselines=[policy_envs:Counts,plain@best,random] run_dir=r"
    train(f"{line} stop_at_step=16")
    played = len(resets)
    assert train(line)["weights_sha256"] == plain["weights_sha256"] and len(resets) == played > 0
    assert logged("r", "eval/return") == logged("plain", "eval/return")
    assert len(logged("r", "baseline/plain@best/length")) == 3


def test_a_killed_run_with_baselines_and_scenarios_resumes_exactly(capsys):
    keys = "eval.baselines=[policy_envs:trader] eval.options=[{day:1},{day:2}] eval.every=64"
    assert_resumes_exactly(f"{SMALL['ppo']} env=policy_envs:Market {keys}", capsys)
    assert logged("killed", "baseline/trader/return") == logged("whole", "baseline/trader/return") != []


def test_objects_from_python_are_policies():
    train(f"{LINE} eval.baselines=[policy_envs:Counts,policy_envs:trader] run_dir=named")
    given = [Counts(), lambda observation: trader(observation), trader, rltrain.load("named")]
    rltrain.train(*LINE.split(), "run_dir=given", "threads=1", config={"eval": {"baselines": given}})
    for name, same in (("Counts", "Counts"), ("lambda", "trader"), ("trader", "trader")):
        assert logged("given", f"baseline/{name}/return") == logged("named", f"baseline/{same}/return")
    assert logged("given", "baseline/Policy/return")[0] == pytest.approx(logged("named", "eval/return")[-1], rel=1e-4)


def test_a_baseline_that_cannot_work_is_refused_before_training(cli, monkeypatch):
    train(f"{SMALL['ppo']} total_steps=16 run_dir=pole")
    monkeypatch.setattr("rltrain.training.runner.Runner.run", None)
    assert "has no tradr" in cli(f"{LINE} eval.baselines=[policy_envs:tradr]").err
    assert "pole does not fit" in cli(f"{LINE} eval.baselines=[pole]").err
    assert "needs evaluations" in cli(f"{LINE} eval.baselines=[random] eval.episodes=0").err
    assert "real hardware" in cli(f"{LINE} eval.baselines=[random] env.replay_actions=false").err


def test_a_baseline_that_fails_loses_no_training(cli, monkeypatch):
    result = cli(f"{LINE} eval.baselines=[policy_envs:answers] run_dir=r env.backend=sync")
    assert result.code and "returned None" in result.err
    monkeypatch.setattr(policy_envs, "ANSWER", 0.0)
    assert "Continuing from step 16" in cli("resume r").out and logged("r", "baseline/answers/return") == [0, 0, 0]


def test_the_baselines_and_scenarios_of_a_strangers_run_need_trust(cli, monkeypatch, tmp_path):
    line = f"{SMALL['ppo']} env=Pendulum env.max_episode_steps=5 total_steps=16"
    monkeypatch.setattr(policy_envs, "ANSWER", 0.0)
    train(f"{line} eval.baselines=[policy_envs:answers] run_dir=a")
    train(f"{line} eval.options=[{{file:a/b.txt}}] run_dir=b")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    assert "call policy_envs:answers" in cli("resume a total_steps=32").err and cli("eval a").code == 0
    assert "a/b.txt" in cli("eval b").err
