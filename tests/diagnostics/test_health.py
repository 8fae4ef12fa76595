"""What a run says when its logged numbers go wrong, and that it says nothing when they do not."""

import runpy
from functools import cache

import gymnasium as gym
import numpy as np
import pytest
from harness import ROOT, SMALL, Parts, request, rows, train

from rltrain.diagnostics.health import Health
from rltrain.evaluation.significance import Sample
from rltrain.runs.folder import RunFolder

STEPS = 20_000
SYMPTOMS = {
    "entropy": {"train/entropy": -2.6},  # a standard deviation of 0.018
    "kl": {"train/kl": 0.5},
    "clipping": {"train/action_clip_fraction": 0.9},
    "critic": {"train/explained_variance": 0.0},
}


def episodes(prefix, mean, std=10.0, count=10):
    return {f"{prefix}/return": mean, f"{prefix}/return_std": std, f"{prefix}/count": count}


def run_that_scores(scores, random=0.0, std=10.0, count=10, extra=None):
    """One row for each evaluation. Training scores the same."""
    logged = [episodes("eval", each, std, count) | episodes("episode", each, std) | (extra or {}) for each in scores]
    logged[0] |= {} if random is None else episodes("baseline/random", random, std, count)
    return logged


@cache
def spaces():
    return Parts(f"{SMALL['ppo']} env=Pendulum preset=plain").plan.spaces


def judge(logged, line="", algo="ppo", scored_since=0):
    """Return the names of the warnings, in the order in which they are given."""
    health = Health(request(f"algo={algo} env=Pendulum preset=plain total_steps={STEPS} {line}").settings, spaces())
    said = []
    for number, row in enumerate(logged, 1):
        said += health.read(row | {"step": STEPS * number // len(logged)}, scored_since)
    return [*said, *health.conclude()]


def test_pooled_samples_are_those_of_all_their_episodes():
    first, second = [1.0, 2.0, 6.0], [10.0, 14.0]
    assert Sample.pooled([Sample.of(first), Sample.of(second)]) == pytest.approx(Sample.of(first + second))
    assert Sample(7, 3, 9).lead_over(Sample(2, 6, 12)) == pytest.approx(5 / (1 + 3) ** 0.5)


@pytest.mark.parametrize("name", SYMPTOMS)
def test_a_symptom_is_named_once_and_only_in_a_run_that_does_badly(name):
    assert judge(run_that_scores([0] * 10, extra=SYMPTOMS[name])) == [name, "random"]
    assert judge(run_that_scores(range(0, 100, 10), extra=SYMPTOMS[name])) == []
    assert judge(run_that_scores([90] * 10, extra=SYMPTOMS[name]), "init_from=teacher") == []
    assert judge(run_that_scores([0] * 10, count=1, extra=SYMPTOMS[name])) == []


def test_a_symptom_is_named_before_the_end_only_while_the_run_is_worse_than_random():
    assert judge(run_that_scores([0] * 7 + [50] * 3, extra=SYMPTOMS["kl"])) == []
    assert judge(run_that_scores([-20] * 7 + [50] * 3, extra=SYMPTOMS["kl"])) == ["kl"]


def test_training_that_never_varies_is_no_fault_if_evaluation_does_better():
    logged = run_that_scores([-200] * 10, -200, std=0)
    assert judge(logged[:3] + [row | episodes("eval", -130) for row in logged[3:]]) == []


def test_a_run_is_not_called_random_where_the_evidence_is_against_that():
    flat = run_that_scores([0] * 10)
    assert judge(flat) == ["random"]
    assert judge(run_that_scores([0] * 10, random=None)) == []
    assert judge([row | {"eval/success_rate": 1.0} for row in flat]) == []
    # A gain of half a standard deviation, which only training's many episodes can show.
    assert judge([row | episodes("episode", number / 2, count=500) for number, row in enumerate(flat)]) == []
    # A rare prize, which ten episodes have missed.
    assert judge([row | episodes("episode", 1, std=200, count=500) for row in flat]) == []


@pytest.mark.parametrize(
    ("returns", "random", "line", "expected"),
    [
        ([-200] * 10, -200, "", ["reward"]),  # a cost for each step, and no goal found
        ([0.7] + [0] * 9, None, "", ["reward"]),  # one lucky episode, and never another
        ([20] + [500] * 9, 20, "", []),
        ([500] * 10, 20, "", []),  # perfect from the first row on
        ([500] * 10, None, "init_from=teacher", []),
        ([0, 0, 0, 0.1] * 2 + [0, 0.1], None, "", []),  # rare rewards
    ],
)
def test_a_return_that_stays_the_same_is_a_fault_only_if_it_is_a_poor_one(returns, random, line, expected):
    assert judge(run_that_scores(returns, random, std=0), line) == expected


@pytest.mark.parametrize(
    ("scores", "options", "expected"),
    [
        ([80, 99, 60], {"std": 3}, ["fall"]),
        ([80, 99, 60], {"std": 35}, []),  # within the noise of ten episodes
        ([80, 99, 75], {"std": 0}, []),  # it keeps most of its gain
        ([80, 99, 60], {"std": 0, "count": 1}, []),  # one episode has no known noise
    ],
)
def test_the_final_policy_is_compared_with_the_best(scores, options, expected):
    assert judge(run_that_scores(scores, **options)) == expected


def test_a_drop_is_measured_in_the_runs_metric_among_comparable_scores():
    logged = [row | {"eval/score_std": 1.0} for row in run_that_scores([50] * 3)]
    logged = [row | {"eval/length": each} for row, each in zip(logged, [40, 10, 30])]
    logged[0]["baseline/random/length"] = 50
    assert judge(logged, "eval.metric=length eval.goal=min") == ["fall"]
    capped = run_that_scores([80, 99, 99, 5, 5, 5], std=1)
    assert judge(capped) == ["fall"] and judge(capped, scored_since=STEPS // 2 + 1) == []


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
@pytest.mark.parametrize(
    ("q", "bonus", "expected"),
    [
        ([1, 10, 20, 25, 25], 0, []),  # the bound is 1 / (1 − 0.9), which it overshoots a little
        ([1, 50, 500, 5000, 5e4], 0, ["q"]),
        ([-1, -50, -500, -5000, -5e4], 0, ["q"]),
        ([1, 50, 60, 9, 9], 0, []),  # it recovers
        ([1, 50, 60, 60, 60], 5, []),  # entropy pays five times as much as the env
    ],
)
def test_q_is_checked_against_the_rewards_bound_in_any_units(q, bonus, expected, unit):
    common = {"train/max_reward": unit, "train/alpha": unit * bonus, "train/entropy": 1}
    assert judge([common | {"train/mean_q": unit * each} for each in q], "algo.gamma=0.9", "sac") == expected


def test_q_is_not_blamed_for_its_initial_values_or_for_rewards_that_hindsight_makes():
    assert judge([{"train/max_reward": 1e-6, "train/mean_q": 0.1}] * 5, algo="sac") == []
    logged = [{"train/max_reward": 0.01, "train/mean_q": each} for each in (0.1, 5, 9, 9, 9)]
    assert judge(logged, algo="sac") == ["q"] and judge(logged, "algo.her=true", "sac") == []
    assert judge(logged, "algo.bonus=rnd", "sac") == []


class Stairs(gym.Env):
    """The agent sees which of eight stairs it is on. Stepping off ends the episode, and each stair costs 250."""

    observation_space = gym.spaces.Box(0, 8, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.stair = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.stair += 1
        return np.full(1, self.stair, np.float32), -250.0, bool(action), self.stair == 8, {}


def test_the_largest_reward_is_logged_in_the_critics_units():
    line = f"{SMALL['dqn']} env=test_health:Stairs preset=plain total_steps=64 eval.episodes=0"
    train(f"{line} run_dir=raw")
    # With γ = 0 a return is one reward. The wrapper makes those ±250, so their standard deviation is 250.
    train(f"{line} algo.gamma=0 wrappers.own._target_=test_health:Flips +wrappers.normalize_reward={{}} run_dir=scaled")
    assert rows("raw")[-1]["train/max_reward"] == 250
    assert rows("scaled")[-1]["train/max_reward"] == pytest.approx(1, rel=0.02)


class Flips(gym.RewardWrapper):
    sign = 1

    def reward(self, reward):
        self.sign = -self.sign
        return self.sign * reward


def test_a_diverging_run_warns_once_across_a_resume_and_its_logs_give_the_same_warnings(capsys, monkeypatch):
    monkeypatch.setattr("rltrain.diagnostics.health.FEWEST_STEPS", 0)
    line = f"{SMALL['dqn']} env=CartPole preset=plain network.hidden=[32,32] algo.lr=0.3 algo.target_every=1"
    line += " algo.gamma=0.99 algo.buffer_size=600 algo.batch_size=32 total_steps=600 log.every=30 run_dir=r"
    line += " eval.episodes=10 eval.deterministic=true"
    train(f"{line} stop_at_step=450")
    train(line)
    out = capsys.readouterr().out
    assert out.count("the critic has diverged") == 1 == out.count("not measurably better than a random one")
    replay = runpy.run_path(str(ROOT / "scripts" / "checks" / "health_check.py"))["replay"]
    assert [warning in out for warning in replay(RunFolder("r")).values()] == [True, True]


def test_a_real_run_logs_its_clipped_actions():
    train(f"{SMALL['a2c']} env=Pendulum preset=plain algo.initial_log_std=3 total_steps=480 log.every=16 run_dir=r")
    shares = [row["train/action_clip_fraction"] for row in rows("r")]
    assert sum(shares) / len(shares) == pytest.approx(0.96, abs=0.03)  # P(|ε| > e⁻³)
