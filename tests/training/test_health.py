"""What a run says when its logged numbers go wrong, and that it says nothing when they do not."""

import pytest
from harness import SMALL, Parts, rows, train

from rltrain.training import health

HEALTHY = {
    "episode/return": -300,
    "episode/return_std": 20,
    "train/entropy": -0.9,  # a spread of 0.1
    "train/kl": 0.04,
    "train/action_clip_fraction": 0.5,
    "train/explained_variance": 0.6,
}


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(health.log, "warning", lambda text, *values: said.append(text % values))
    return said


def watch(logged, line="", earlier=0):
    plan = Parts(f"{SMALL['ppo']} env=Pendulum preset=plain total_steps=100 {line}").plan
    logged = [row | {"step": step} for step, row in enumerate(logged)]
    watcher = health.Health(plan.settings, plan.spaces, logged[:earlier])
    for row in logged[earlier:]:
        watcher.notice(row)
    watcher.judge_final_policy()


@pytest.mark.parametrize(
    ("fault", "key"),
    [
        ({"train/entropy": -2.6}, "algo.entropy_coef"),  # a spread of 0.018
        ({"train/kl": 0.5}, "algo.target_kl"),
        ({"train/action_clip_fraction": 0.9}, "algo.bounds_coef"),
        ({"train/explained_variance": 0.0}, "wrappers.normalize_reward"),
        ({"episode/return": 0, "episode/return_std": 0, "train/explained_variance": 0.0}, "has returned 0"),
        ({"episode/return_std": 1e-9}, "every episode has returned -300"),  # a cost for each step, and no goal found
    ],
)
def test_a_lasting_fault_is_named_once_even_across_a_resume(fault, key, warnings):
    watch([HEALTHY | fault] * 100)
    assert len(warnings) == 1 and key in warnings[0]
    watch([HEALTHY | fault] * 100, earlier=70)
    assert len(warnings) == 1


def test_a_passing_spike_a_late_narrow_policy_and_a_critic_with_nothing_left_to_explain_are_healthy(warnings):
    spikes = [HEALTHY | {"train/kl": 0.5}] * 9 + [HEALTHY]
    watch(spikes * 5 + [HEALTHY | {"train/entropy": -4, "train/explained_variance": -0.1}] * 50)
    assert warnings == []


@pytest.mark.parametrize(
    ("returns", "is_stuck"),
    [
        ([0.7] + [0] * 99, True),  # one lucky episode, and never another
        ([20] + [500] * 99, False),  # solved
        (([0] * 39 + [0.1]) * 2 + [0] * 20, False),  # rare rewards
    ],
)
def test_a_return_that_stays_the_same_is_a_fault_only_at_its_lowest(returns, is_stuck, warnings):
    watch([{"episode/return": each} for each in returns])
    assert len(warnings) == is_stuck


@pytest.mark.parametrize(
    ("scores", "spread", "line", "expected"),
    [
        ([8, 9.9, 7.5], 0.3, "", ["the final policy scores 7.5, far below the 9.9 of step 1."]),
        ([8, 9.9, 7.5], 2.0, "", []),  # within the noise of ten episodes
        ([8, 9.9, 9.0], 0.0, "", []),
        ([4, 1, 3], 0.0, "eval.goal=min", ["the final policy scores 3, far below the 1 of step 1."]),
    ],
)
def test_the_final_policy_is_held_against_the_best(scores, spread, line, expected, warnings):
    episodes = {"episode/return": 5, "eval/return_std": spread, "eval/count": 10}
    watch([episodes | {"eval/return": each} for each in scores], line)
    assert [each.partition(" Use")[0] for each in warnings] == expected


def test_a_real_run_logs_its_clipped_actions_and_warns_of_them(capsys):
    train(f"{SMALL['a2c']} env=Pendulum preset=plain algo.initial_log_std=3 total_steps=480 log.every=16 run_dir=r")
    shares = [row["train/action_clip_fraction"] for row in rows("r")]
    assert sum(shares) / len(shares) == pytest.approx(0.96, abs=0.03)  # P(|ε| > e⁻³)
    assert capsys.readouterr().out.count("of the actions are clipped") == 1
