"""Evaluation: which task it plays, for how long and with which actions, and what its scores are compared with."""

import csv
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from harness import SMALL, Parts, read_checkpoint, rows, summary, train

import rltrain
from rltrain.envs.vector import Episode
from rltrain.evaluation.episodes import Match, run_episodes
from rltrain.evaluation.sampling_trial import SamplingTrial

TINY = f"{SMALL['a2c']} preset=plain"
BLANK = np.zeros(1, np.float32)


class Lasts(gym.Env):
    """Pays `wage` a step, and 7 more when it ends after `length` steps. With a length of 0 it never ends."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length=4, wage=0.0):
        self.length = length
        self.wage = wage

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return BLANK, {}

    def step(self, action):
        self.steps += 1
        is_over = self.steps == self.length
        return BLANK, self.pay(action) + 7 * is_over, is_over, False, {}

    def pay(self, action):
        return self.wage


class Hardens(Lasts):
    def set_progress(self, step, total_steps):
        self.wage = -step / total_steps


class Alternate(Lasts):
    """Pays 1 whenever the action differs from the one before, which the agent cannot see."""

    previous = None

    def pay(self, action):
        paid = self.steps > 1 and action != self.previous
        self.previous = action if self.steps < self.length else None
        return float(paid)


class Masked(Lasts):
    """Pays the action's number, and allows only 1 and 3."""

    action_space = gym.spaces.Discrete(4)

    def action_masks(self):
        return np.array([0, 1, 0, 1], bool)

    def pay(self, action):
        return action


class Wears(Lasts):
    """Each step that this copy has ever taken lowers its wage."""

    def pay(self, action):
        self.wage -= 1
        return self.wage


def evaluated(folder, tag="eval/return"):
    return [row[tag] for row in rows(folder) if tag in row]


def returns_in(path):
    with open(path, newline="") as file:
        return [float(row["return"]) for row in csv.DictReader(file)]


def best_step(folder):
    return read_checkpoint(f"{folder}/checkpoints/best.safetensors")["steps"]


def test_evaluation_does_not_favour_short_episodes():
    parts = Parts("env=toy_envs:Counter env.num_envs=2 env.backend=sync")
    for copy, length in zip(parts.envs.copies, (1, 10)):
        copy.adapter.env.unwrapped.length = length
    episodes = run_episodes(parts.algorithm, parts.envs, Match(0, 4, 1))
    assert np.mean([episode.returns for episode in episodes]) == 5.5
    played = [run_episodes(parts.algorithm, parts.envs, Match(0, 4, 1, budget=budget)) for budget in (18, 30, 40)]
    assert [[each.length for each in episodes] for episodes in played] == [[], [1, 10], [1, 10, 1, 10]]


def test_evaluation_plays_the_last_stage_of_a_curriculum(cli):
    train(f"{TINY} env=test_evaluation:Hardens total_steps=64 eval.every=16 checkpoint.every=16 run_dir=r")
    assert evaluated("r") == [7 - 4] * 4 and evaluated("r", "baseline/random/return") == [7 - 4] * 4
    assert rows("r")[0]["episode/return"] == 7
    assert cli("eval r at=48 out=a.csv").code == 0 and returns_in("a.csv") == [3, 3]


def test_without_evaluation_an_easy_stage_is_not_the_best():
    train(f"{TINY} env=test_evaluation:Hardens total_steps=64 eval.every=16 eval.episodes=0 run_dir=r")
    assert evaluated("r", "episode/score") == [7, 6, 5, 4] and best_step("r") == 64


def test_scores_of_other_settings_are_not_compared_and_each_keeps_its_best(cli):
    line = f"{TINY} env=test_evaluation:Lasts env.kwargs.wage=-3 eval.every=16 checkpoint.keep=1 run_dir=r"
    train(f"{line} total_steps=16")
    earlier = Path("r/checkpoints/best.safetensors").read_bytes()
    assert "choose it with at=16" in cli("resume r total_steps=48 eval.max_steps=1").out
    assert evaluated("r") == [-5, -3, -3] and best_step("r") == 48 and summary("r")["scored_since"] == 17
    assert evaluated("r", "baseline/random/return") == [-5, -3, -3]
    assert earlier in [path.read_bytes() for path in Path("r/checkpoints").glob("*.safetensors")]
    assert cli("eval r at=16 out=a.csv").code == 0 and returns_in("a.csv") == [-5, -5]


def test_the_earlier_best_competes_again_when_its_settings_come_back(cli, monkeypatch):
    train(f"{TINY} env=test_evaluation:Lasts eval.every=16 total_steps=16 run_dir=r")
    monkeypatch.setattr(Lasts, "pay", lambda self, action: -1)
    cli("resume r total_steps=32 eval.deterministic=false")
    assert evaluated("r") == [7, 3] and best_step("r") == 32
    cli("resume r total_steps=48 eval.deterministic=auto")
    assert evaluated("r") == [7, 3, 3] and best_step("r") == 16


@pytest.fixture
def short_caps(monkeypatch):
    """A first cap of 10 steps, and a patience of 100."""
    from rltrain.progress import Progress

    defaults = tuple(10 if each == 10_000 else each for each in Progress.__init__.__defaults__)
    monkeypatch.setattr(Progress.__init__, "__defaults__", defaults)
    monkeypatch.setattr("rltrain.evaluation.step_cap.ENDLESS_STEPS", 100)


@pytest.mark.parametrize("episodes", [0, 2])
def test_an_episode_that_ends_by_itself_is_not_cut_though_training_has_seen_no_end(episodes, short_caps, cli, capsys):
    train(f"{TINY} env=test_evaluation:Lasts env.kwargs.length=70 total_steps=16 eval.episodes={episodes} run_dir=r")
    assert evaluated("r") == [7] * bool(episodes) and "warning" not in capsys.readouterr().out
    for options in ("", "record=long/episodes", "env.kwargs.length=95"):
        assert cli(f"eval r episodes=2 out=a.csv {options}").code == 0 and returns_in("a.csv") == [7, 7]
    assert cli("eval r episodes=2 out=a.csv max_steps=69").code == 0 and returns_in("a.csv") == [0, 0]


def test_an_endless_env_is_waited_for_once_and_then_scored_at_the_cap(short_caps, cli, capsys):
    train(f"{TINY} env=test_evaluation:Lasts env.kwargs={{length:0,wage:2}} total_steps=48 eval.every=16 run_dir=r")
    out = capsys.readouterr().out
    assert evaluated("r") == [20] * 3 and out.count("gets up to 100") == 1 == out.count("cap of 10 steps")
    assert "gets up to" not in cli("eval r out=a.csv").out and returns_in("a.csv") == [20, 20]
    assert cli("eval r out=a.csv env.kwargs.length=50").code == 0 and returns_in("a.csv") == [107, 107]


def test_an_end_that_training_reaches_lifts_the_cap_and_outdates_the_cut_scores(short_caps):
    line = "env=test_evaluation:Lasts env.kwargs={length:120,wage:-1} total_steps=256 eval.every=128 run_dir=r"
    train(f"{TINY} {line}")
    assert evaluated("r") == [-10, -113] and best_step("r") == 256


def test_where_sampling_is_clearly_better_it_is_the_runs_policy_everywhere(cli):
    """Either fixed action earns nothing in 41 steps, and a fair coin earns 20 ± 3.2."""
    line = f"{TINY} env=test_evaluation:Alternate env.kwargs.length=41 total_steps=16 eval.episodes=10 algo.lr=1e-9"
    result = train(f"{line} run_dir=r")
    assert result["eval_return"] == pytest.approx(27, abs=3) and result["deterministic"] is False
    assert evaluated("r", "eval/greedy_score") == [7] and evaluated("r", "eval/sampled_score") == [result["score"]]
    for at in ("latest", "best"):
        policy = rltrain.load("r", at)
        assert {policy.act(BLANK) for _ in range(30)} == {0, 1} == set(policy.act_batch(np.zeros((30, 1))).tolist())
        assert len({policy.act(BLANK, deterministic=True) for _ in range(30)}) == 1
    assert "sampled" in cli("eval r out=a.csv").out and np.mean(returns_in("a.csv")) == pytest.approx(27, abs=3)
    assert cli("eval r out=a.csv deterministic=true").code == 0 and set(returns_in("a.csv")) == {7}
    assert "needs sampling" in cli("export r").out

    assert train(f"{line} eval.deterministic=true run_dir=greedy")["eval_return"] == 7
    assert train(f"{line} eval.goal=min run_dir=least")["deterministic"] is True
    assert len({rltrain.load("greedy").act(BLANK) for _ in range(5)}) == 1


def played(*returns):
    return [Episode(0, [each], each, 1) for each in returns]


@pytest.mark.parametrize(
    ("greedy", "sampled", "training", "rounds", "is_better"),
    [
        ([0, 2] * 5, [9, 11] * 5, [], 1, True),
        ([0, 2] * 5, [0.2, 2.2] * 5, [], 1, False),  # 0.4 standard errors
        ([0, 2] * 5, [1.1, 3.1] * 5, [], 4, True),  # 2.3, and 4.9 with four times the episodes
        ([0, 2] * 5, [9, 11] * 5, [10] * 19 + [-200], 1, False),  # only training has met the rare penalty
        ([0, 2] * 5, [0.6, 2.6] * 5, [], 4, False),  # 1.3, and 2.6 with four times as many
        ([0], [50], [], 1, False),  # nothing tells the noise of one episode
        ([0], [50], [48, 52] * 3, 1, True),
        ([0], [50], [0, 100] * 3, 1, False),
    ],
)
def test_sampling_must_lead_by_more_than_the_noise(greedy, sampled, training, rounds, is_better):
    calls = []

    def play(deterministic, number):
        calls.append(number)
        return played(*(greedy if deterministic else sampled))

    trial = SamplingTrial(play, lambda episodes: [each.team_return for each in episodes], played(*training))
    assert trial.run(played(*greedy)) == (played(*sampled), is_better) and max(calls) + 1 == rounds


def test_only_the_last_evaluation_tries_sampling_unless_training_suggests_it():
    line = f"{TINY} total_steps=64 eval.every=16 eval.episodes=5 algo.lr=1e-9"
    train(f"{line} env=test_evaluation:Lasts run_dir=alike")
    train(f"{line} env=test_evaluation:Alternate run_dir=better")
    tried = [[row["step"] for row in rows(run) if "eval/sampled_score" in row] for run in ("alike", "better")]
    assert tried == [[64], [32, 48, 64]]  # by step 16, four training episodes have ended, which are too few


def test_the_random_policy_is_uniform_over_legal_actions():
    """A hundred draws of 1 or 3 add up to 200 ± 10."""
    line = f"{TINY} env=test_evaluation:Masked env.kwargs.length=100 total_steps=48 eval.every=16 eval.episodes=10"
    train(f"{line} run_dir=r stop_at_step=32")
    train(f"{line} run_dir=r")
    assert evaluated("r", "baseline/random/return") == [pytest.approx(207, abs=10)] * 3
    assert evaluated("r", "baseline/random/return_std") == [pytest.approx(10, abs=5)] * 3


def test_the_random_policy_changes_nothing_else_and_never_drives_real_hardware(monkeypatch):
    def logged(folder):
        return [{tag: row[tag] for tag in row if not tag.startswith(("time/", "baseline/"))} for row in rows(folder)]

    line = f"{TINY} env=test_evaluation:Wears total_steps=48 eval.every=16"
    scored = train(f"{line} run_dir=scored")
    monkeypatch.setattr(
        "rltrain.evaluation.evaluator.Evaluator.try_random_policy", lambda *_: pytest.fail("it was played")
    )
    hardware = train(f"{line} env.replay_actions=false run_dir=hardware")
    train(f"{line} eval.episodes=0")
    assert logged("scored") == logged("hardware") and scored["weights_sha256"] == hardware["weights_sha256"]
    assert evaluated("scored", "baseline/random/return") == [7 - 10] * 3


def test_an_env_that_fails_on_random_actions_only_loses_the_baseline(monkeypatch):
    monkeypatch.setattr("rltrain.spaces.agents.Spaces.allowed_action", lambda *_: np.full((2, 1, 1), 9))
    monkeypatch.setattr(Lasts, "pay", lambda self, action: [0, 0][action])
    train(f"{TINY} env=test_evaluation:Lasts env.backend=sync total_steps=32 eval.every=16 run_dir=r")
    assert evaluated("r") == [7, 7] and evaluated("r", "baseline/random/return") == []


def test_an_episode_that_never_ends_logs_its_reward_for_each_step(capsys, monkeypatch):
    """Step n of each env pays n, and a row covers 16 steps of both."""
    monkeypatch.setattr(Lasts, "pay", lambda self, action: self.steps)
    line = f"{TINY} env=test_evaluation:Lasts env.kwargs.length=0 eval.episodes=0 total_steps=96 log.every=32 run_dir=r"
    train(f"{line} stop_at_step=48")
    assert train(line)["reward_per_step"] == 40.5 and "a reward of 40.5 a step" in capsys.readouterr().out
    assert evaluated("r", "train/reward_per_step") == [8.5, 24.5, 40.5]


def test_a_teams_reward_for_each_step_is_the_mean_over_its_agents():
    """The two agents earn 2 and 4 in four steps."""
    train(f"{SMALL['mappo']} env=toy_envs:Leavers total_steps=16 eval.episodes=0 run_dir=r")
    assert evaluated("r", "train/reward_per_step") == [0.75]
