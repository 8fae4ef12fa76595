"""`rltrain eval` with several policies, and with policies that are not runs."""

import csv
import json
import re
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import policy_envs
import pytest
import torch
from harness import SMALL, train
from policy_envs import Counts, Market, Markets, trader
from scipy import stats

import rltrain
from rltrain.policies.named import policy_names

MARKET = "env=policy_envs:Market"


def read(path="a.csv"):
    """The rows of each policy."""
    by_policy = {}
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            by_policy.setdefault(row["policy"], []).append(row)
    return by_policy


def column(rows, name="return"):
    return [float(row[name]) for row in rows]


def play(env, act, **reset):
    """The return of one episode, from a plain Gymnasium loop."""
    observation, _ = env.reset(**reset)
    total, is_over = 0.0, False
    while not is_over:
        action = np.clip(np.ravel(act(observation.copy())), env.action_space.low, env.action_space.high)
        observation, reward, terminated, truncated, _ = env.step(action.astype(np.float32))
        total, is_over = total + reward, terminated or truncated
    return total


def counts():
    policy = Counts()
    policy.reset()
    return policy.act


@pytest.mark.parametrize("envs", ["env.num_envs=1", "env.num_envs=3", "env.num_envs=4 env.backend=async threads=2"])
def test_scripted_policies_score_exactly_as_in_a_plain_loop(cli, envs):
    assert cli(f"eval policy_envs:trader policy_envs:Counts {MARKET} episodes=7 {envs} out=a.csv").code == 0
    table = read()
    seeds = [int(row["seed"]) for row in table["trader"]]
    assert len(set(seeds)) == 7 and column(table["Counts"], "seed") == seeds
    assert column(table["trader"]) == [play(Market(), trader, seed=seed) for seed in seeds]
    assert column(table["Counts"]) == [play(Market(), counts(), seed=seed) for seed in seeds]


def test_runs_with_other_seeds_sizes_and_wrappers_meet_the_same_episodes(cli):
    train(f"{SMALL['ppo']} env=Pendulum env.max_episode_steps=9 total_steps=16 run_dir=a/0 seed=1")
    train(f"{SMALL['sac']} env=Pendulum total_steps=24 run_dir=b/0 wrappers.frame_stack.frames=2")
    out = cli("eval a/0 b/0@best random deterministic=true episodes=20 out=a.csv").out
    table = read()
    assert list(table) == ["0", "0@best", "random"] and "0@best plays within wrappers of its own" in out
    seeds = [int(row["seed"]) for row in table["0"]]
    env = gym.make("Pendulum-v1", max_episode_steps=9)
    for name, run, wrapped in (
        ("0", "a/0", env),
        ("0@best", "b/0", gym.wrappers.FrameStackObservation(env, 2, padding_type="zero")),
    ):
        expected = [play(wrapped, rltrain.load(run).act, seed=seed) for seed in seeds]
        assert column(table[name]) == pytest.approx(expected, rel=1e-4)
    paired = stats.ttest_rel(column(table["random"]), column(table["0"])).confidence_interval()
    printed = re.findall(r"\[(\S+), (\S+)\]", next(line for line in out.splitlines() if line.startswith("random")))
    assert list(map(float, printed[1])) == pytest.approx(list(paired), rel=0.01, abs=0.06)


def test_each_scenario_is_played_once(cli, monkeypatch):
    Path("days.yaml").write_text("".join(f"- day: {day}\n" for day in range(1, 6)))
    train(f"{SMALL['ppo']} {MARKET} total_steps=16 run_dir=r")
    days, reset = [], Market.reset

    def noted(self, *, seed=None, options=None):
        days.append(options and options["day"])
        return reset(self, seed=seed, options=options)

    monkeypatch.setattr(Market, "reset", noted)
    assert cli("eval r policy_envs:trader options=days.yaml out=a.csv").code == 0
    assert sorted(filter(None, days)) == sorted(2 * [1, 2, 3, 4, 5])
    assert column(read()["trader"]) == [play(Market(), trader, options={"day": day}) for day in range(1, 6)]
    assert "5 scenarios" in cli("eval r options=days.yaml episodes=6").err
    assert "2 scenarios" in cli("eval r 'eval.options=[{day:1},{day:2},{day:3}]' episodes=2").out
    Path("wrong.yaml").write_text("day: 1\n")
    assert "- day: 1" in cli("eval r options=wrong.yaml").err and "not a file" in cli("eval r options=no.yaml").err


def test_a_policy_that_draws_random_numbers_does_not_change_the_episodes(cli):
    assert cli("eval policy_envs:first policy_envs:gambler random env=policy_envs:Lottery out=a.csv").code == 0
    first, *others = map(column, read().values())
    assert len(set(first)) == 10 and others == [first, first]


@pytest.mark.parametrize("mode", ["SameStep", "NextStep", "Disabled"])
def test_a_simulator_gives_every_policy_the_same_starts_in_every_round(cli, mode):
    line = f"env=policy_envs:Markets env.kwargs.mode={mode} env.num_envs=3 episodes=8 out=a.csv"
    assert cli(f"eval policy_envs:CountsOne policy_envs:CountsAll policy_envs:quits {line}").code == 0
    table = read()
    for row, quitter in zip(table["CountsOne"], table["quits"]):
        start, _ = Markets().reset(seed=int(row["seed"]))
        price, length = (start[key][int(row["episode"]) % 3].item() for key in ("price", "left"))
        assert float(row["return"]) == pytest.approx(price * length * (length + 1) / 2)
        assert float(quitter["return"]) == pytest.approx(-2 * price)
    assert column(table["CountsAll"]) == column(table["CountsOne"]) and len(set(column(table["quits"]))) == 8


def test_a_simulator_plays_scenarios_and_is_recorded(cli):
    line = "eval policy_envs:CountsAll env=policy_envs:Markets env.num_envs=3 out=a.csv"
    assert cli(f"{line} 'options=[{{day:1}},{{day:2}}]'").code == 0
    lengths = [Markets(2).reset(options={"day": day})[0]["left"][0].item() for day in (1, 2)]
    assert column(read()["CountsAll"], "length") == lengths
    assert cli(f"{line} episodes=5 record=sim/counts").code == 0
    episodes = list(minari.load_dataset("sim/counts-v0"))
    assert [each.rewards.sum() for each in episodes] == pytest.approx(column(read()["CountsAll"]))
    for each in episodes:
        assert each.actions.ravel().tolist() == list(range(1, len(each) + 1)) and each.terminations[-1]
        assert each.observations["left"].tolist() == list(range(len(each), -1, -1))


def test_a_scripted_policy_is_recorded_and_filmed_on_the_same_episodes(cli):
    cli(f"eval policy_envs:Counts {MARKET} episodes=3 env.num_envs=3 out=a.csv")
    assert cli(f"eval policy_envs:Counts {MARKET} episodes=3 record=toy/counts out=b.csv").code == 0
    assert read("b.csv") == read()
    for each in minari.load_dataset("toy/counts-v0"):
        assert each.actions.ravel().tolist() == [1e4 * step for step in range(1, len(each) + 1)]
    assert cli(f"eval policy_envs:Counts random {MARKET} episodes=1 video=true out=c.csv").code == 0
    assert sorted(path.name for path in Path().glob("*.mp4")) == ["c_1_Counts.mp4", "c_2_random.mp4"]
    assert "one policy" in cli(f"eval policy_envs:Counts random {MARKET} record=toy/two").err


def test_a_team_is_scripted_by_agent(cli):
    assert cli("eval policy_envs:all_move env=toy_envs:Leavers episodes=2 out=a.csv").code == 0
    assert column(read()["all_move"], "team_return") == [6, 6]
    assert "a dict by agent" in cli("eval policy_envs:first env=toy_envs:Leavers").err


def test_a_sweep_stands_for_its_runs_and_each_stores_a_named_result(cli):
    for seed in (0, 1):
        train(f"{SMALL['a2c']} {MARKET} total_steps=16 seed={seed} run_dir=sweep/{seed}")
    for _ in range(2):  # the second replaces the first
        assert cli("eval sweep policy_envs:trader episodes=3 name=winter out=a.csv").code == 0
    table = read()
    for seed in "01":
        stored = json.loads(Path(f"sweep/{seed}/eval/winter.json").read_text())
        assert stored["episodes"]["return"] == column(table[seed]) and stored["step"] == 16
        assert {name: each["return"] for name, each in stored["baselines"].items()} == {
            "trader": column(table["trader"])
        }
    assert "one checkpoint" in cli("eval sweep/0 sweep/0@best name=winter").err
    assert "letters" in cli("eval sweep name=../up").err


def test_a_run_plays_another_env_and_only_the_code_that_is_used_needs_trust(cli, monkeypatch, tmp_path):
    train(f"{SMALL['a2c']} {MARKET} total_steps=16 run_dir=r")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    assert "trust=true" in cli("eval random r").err and cli(f"eval random r {MARKET}").code == 0
    assert "does not fit" in cli("eval r env=Pendulum").err


def test_equal_names_keep_more_of_their_paths():
    for folder in ("a/x/0", "b/x/0", "b/y/1"):
        Path(folder).mkdir(parents=True)
    texts = ["a/x/0", "b/x/0", "b/y/1@best", "m:f", "n:f", "m:g", "random"]
    assert policy_names(texts) == ["a.x.0", "b.x.0", "1@best", "m.f", "n.f", "g", "random"]


def test_torch_is_left_as_it_was(cli):
    before = torch.get_rng_state()
    cli("eval random env=policy_envs:Markets episodes=4")
    assert torch.equal(torch.get_rng_state(), before)


def test_a_scripted_policy_scores_the_same_whichever_run_comes_first(cli):
    train(f"{SMALL['a2c']} {MARKET} total_steps=16 run_dir=plain")
    train(f"{SMALL['a2c']} {MARKET} total_steps=16 run_dir=skips wrappers.frame_stack.frames=2")
    for order in ("plain skips", "skips plain"):
        assert cli(f"eval {order} policy_envs:trader episodes=2 out=a.csv").code == 0
        rows = read()["trader"]
        assert column(rows) == [play(Market(), trader, seed=int(row["seed"])) for row in rows]
    assert "Counts sees the env through these wrappers" in cli("eval skips policy_envs:Counts episodes=1").out


def test_a_report_files_a_result_under_the_env_and_the_checkpoint_that_played(cli):
    for seed in (0, 1):
        train(f"{SMALL['a2c']} env=CartPole total_steps=16 seed={seed} run_dir=runs/{seed}")
    cli("eval runs policy_envs:first env=CartPole-v0 episodes=2 name=w")
    assert "was trained on CartPole-v1" in cli("eval runs random env=CartPole-v0 episodes=2 name=w").out
    assert list(json.loads(Path("runs/0/eval/w.json").read_text())["baselines"]) == ["first", "random"]
    cli("eval runs/1@best env=CartPole-v0 episodes=2 name=w")
    assert "episodes.at=best" in cli("report runs eval=w").out


def test_a_scenario_that_would_be_misread_or_leak_is_refused(cli, monkeypatch):
    Path("days.yaml").write_text("- day: 10\n- day: 010\n")
    assert "line 2" in cli(f"eval random {MARKET} options=days.yaml").err
    assert "scenario {'night': 1}" in cli(f"eval random {MARKET} 'options=[{{night:1}}]'").err
    monkeypatch.setenv("TOKEN", "hunter2hunter2")
    for command in ("eval random", "algo=ppo"):
        assert "cannot read a variable" in cli(f"{command} {MARKET} 'eval.options=[{{day:${{oc.env:TOKEN}}}}]'").err


def test_a_policy_for_one_env_gets_its_row_of_a_simulators_info(cli, monkeypatch):
    reset = Markets.reset
    monkeypatch.setattr(
        Markets, "reset", lambda *given, **named: (reset(*given, **named)[0], {"tip": torch.arange(3), "version": 2})
    )
    monkeypatch.setattr(
        policy_envs,
        "quits",
        lambda observation, info: -1.1 - 0.1 * info["tip"] * info["version"] if "tip" in info else 0,
    )
    assert cli("eval policy_envs:quits env=policy_envs:Markets episodes=3 out=a.csv").code == 0
    rows = read()["quits"]
    prices = Markets().reset(seed=int(rows[0]["seed"]))[0]["price"].flatten()
    assert column(rows) == pytest.approx((prices * torch.tensor([-1.1, -1.3, -1.5])).tolist())
