"""Whatever chooses among policies puts those that keep the `constraints` first."""

import csv
import math
import re
from pathlib import Path

import pytest
from harness import QUICK, SMALL, summary, train
from limit_envs import Script

import rltrain
from rltrain.checkpoint.store import Checkpoints
from rltrain.runs.limits import describe_costs, violation

TINY = f"{SMALL['a2c']} env=limit_envs:Script env.backend=sync"


@pytest.fixture
def scripted(monkeypatch):
    """Train a run whose evaluations give these returns and costs, under a limit of 5."""

    def run(results, line=""):
        def next_stage(row):
            Script.stage += "eval/return" in row or "episode/score" in row

        monkeypatch.setattr(Script, "stage", 0)
        results_text = str(results).replace(" ", "")
        budget = f"total_steps={16 * len(results)} eval.every=16"
        return train(
            f"{TINY} env.kwargs.results={results_text} {budget} constraints.cost=5 run_dir=run {line}", next_stage
        )

    return run


def step_of(at):
    return Checkpoints(Path("run/checkpoints")).read(at)["steps"]


def test_a_violation_adds_up_relative_excesses_and_an_unknown_cost_keeps_no_limit():
    limits = {"wear": 10, "heat": -4, "crash": 0}
    assert violation({"wear": 10, "heat": -9, "crash": 0}, limits) == 0
    assert violation({"wear": 15, "heat": -3, "crash": 2}, limits) == 0.5 + 0.25 + 2
    assert violation({"wear": 1}, limits) == violation({"wear": math.nan}, {"wear": 1}) == math.inf
    assert describe_costs({"wear": 10.02, "heat": -9}, limits) == "wear 10.020 > 10, heat -9 ≤ -4, crash not measured"
    assert describe_costs({"cold": 1.002}, {"cold": 1}) == "cold 1.002 > 1"


def test_the_best_checkpoint_within_the_limit_replaces_a_final_one_that_breaks_it(scripted, cli, capsys):
    result = scripted([[90, 9], [20, 5], [10, 1], [80, 6]])
    printed = " ".join(capsys.readouterr().out.split())
    assert "has not met the limit on cost. The best checkpoint, of step 32, has met" in printed
    assert result["broken_limits"] == ["cost"] and result["costs"] == {"cost": 6}
    assert [step_of(at) for at in ("best", None, "latest")] == [32, 32, 64]
    assert "at step 32" in cli("eval run").out and "at step 64" in cli("eval run at=latest").out
    assert "over the limit on cost" in " ".join(cli("status run").out.split())
    values = [rltrain.load("run", *at).value([0.0]) for at in ((), ("best",), ("latest",))]
    assert values[0] == values[1] != values[2]


@pytest.mark.slow
def test_export_takes_the_same_checkpoint(scripted, cli):
    scripted([[20, 5], [80, 6]])
    result = cli("export run")
    assert result.code == 0 and "of step 16" in " ".join(result.out.split())


def test_a_final_policy_within_the_limit_is_used_even_if_it_is_not_the_best(scripted, capsys):
    assert scripted([[90, 5], [20, 5]])["broken_limits"] == []
    assert [step_of("best"), step_of(None)] == [16, 32] and "has not met" not in capsys.readouterr().out


def test_if_no_checkpoint_keeps_the_limit_the_best_is_the_closest_and_the_run_says_so(scripted, capsys):
    scripted([[90, 9], [10, 6], [80, 7]])
    assert "No checkpoint has met the constraints" in " ".join(capsys.readouterr().out.split())
    assert [step_of("best"), step_of(None)] == [32, 48]


@pytest.mark.parametrize("key", ["stop_at", "stop_at_return"])
def test_a_goal_is_reached_only_within_the_limit(scripted, key):
    assert scripted([[90, 9], [10, 1], [60, 5], [70, 5]], f"{key}=50")["steps"] == 48


def test_with_no_evaluations_the_greedy_episodes_of_training_decide(scripted):
    assert scripted([[90, 9]] * 2, "eval.episodes=0")["costs"] == {"cost": 9}


@pytest.mark.parametrize(("limit", "deterministic"), [(0.2, True), (0.9, False)])
@pytest.mark.parametrize("bias", [-0.5, 0.5])
def test_sampling_is_chosen_only_within_the_limit(bias, limit, deterministic):
    """The policy takes the costly action 27% or 73% of the time, and so greedily never or always."""
    line = f"{TINY} env=limit_envs:Gamble total_steps=16 algo.lr=1e-9 eval.episodes=60 constraints.cost={limit}"
    result = train(f"{line} callbacks.bias._target_=limit_envs:Bias callbacks.bias.bias={bias}")
    assert result["deterministic"] is deterministic
    assert bool(result["broken_limits"]) is (bias > 0 and limit == 0.2)


def test_a_sweep_a_report_and_eval_put_the_limit_first(cli, in_process):
    swept = cli(f"-m {QUICK} {TINY} total_steps=16 constraints.cost=5 env.kwargs.bid=9,2,6,4 run_dir=runs/sweep").out
    assert re.findall(r"bid=(\d) +eval return", swept) == ["4", "2", "6", "9"] and "cost 9 > 5 (1 of 1 seeds)" in swept
    # A run with no limit of its own is held to that of the others, if it has measured the same sum.
    train(f"{TINY} total_steps=16 env.kwargs.bid=3 log.info.cost=sum run_dir=runs/measured")
    train(f"{TINY} total_steps=16 env.kwargs.bid=5 log.info=[cost] run_dir=runs/last")
    train(f"{TINY} total_steps=16 env.kwargs.bid=50 run_dir=runs/unmeasured")
    assert "cost not measured" in cli("report runs x=steps").out
    with open("report/groups.csv") as file:
        ranked = [(float(row["mean"]), int(row["over_limit"])) for row in csv.DictReader(file)]
    assert ranked == [(4, 0), (3, 0), (2, 0), (6, 1), (9, 1), (50, 1), (5, 1)]
    assert "(1 not within limits)" in Path("report/table.md").read_text()

    constrained = next(Path("runs/sweep").glob("*9*"))
    compared = cli(f"eval runs/unmeasured {constrained} name=again").out
    assert "unmeasured breaks a limit: cost 50.0 > 5" in compared
    assert "cost 50.0 > 5" in cli(f"report runs/unmeasured {constrained} eval=again out=again").out
    assert "random keeps the limits: cost 0 ≤ 1" in cli("eval random env=limit_envs:Script constraints.cost=1").out


@pytest.mark.parametrize(("limit", "winner"), [(5, 4), (1, 2)])
def test_a_search_is_won_within_the_limit_or_else_by_the_closest(cli, in_process, limit, winner):
    line = f"-m {QUICK} {TINY} total_steps=32 eval.every=16 search.seeds=1 search.trials=6 run_dir=search"
    result = cli(f"{line} constraints.cost={limit} constraints.fuel.used=1 env.kwargs.bid=9,8,7,6,4,2")
    assert "fuel.used: 1" in Path("search/best.yaml").read_text()
    assert f"bid: {winner}" in Path("search/best.yaml").read_text()
    assert ("No trial has met the constraints" in result.out) is (limit == 1)
    assert summary("search/trial-000_seed-0")["costs"]
