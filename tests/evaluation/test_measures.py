"""A user's own measure of success, and curricula."""

import csv
import re
from pathlib import Path

import pytest
from harness import QUICK, SMALL, Parts, assert_resumes_exactly, read_checkpoint, rows, slow, summary, train

from rltrain.envs.episode_info import SUCCESS_MEASURES, InfoTally
from rltrain.envs.vector import Episode
from rltrain.errors import InputError
from rltrain.evaluation.measures import episode_metrics

REPORTS = f"{SMALL['a2c']} env=research_envs:Reports env.backend=sync algo.horizon=6 total_steps=48 eval.every=12"
# Evaluations come at a quarter, a half, three quarters and the end, where the error is 0.25, 0, 0.25 and 0.5.
ERROR = f"{REPORTS} env=research_envs:Drifts log.info=[error] eval.metric=info/error"


def column(run, tag):
    return [row.get(tag) for row in rows(run)]


def test_equal_returns_have_no_spread():
    episodes = [Episode(0, [0.1], 0.1, 1, {})] * 3  # their mean rounds to another number
    assert episode_metrics("eval", episodes, Parts("env=CartPole").plan.spaces)["eval/return_std"] == 0


@pytest.mark.parametrize(
    "env",
    [
        "",
        "env.backend=async",
        "env=simulators:vector env.backend=auto env.kwargs={env:research_envs:Reports,mode:SameStep}",
    ],
)
def test_info_is_reduced_over_each_episode_and_progress_reaches_every_env(env):
    train(f"{REPORTS} {env} log.info={{age:sum,cost:mean,arm.speed:sum,fraction:last}} run_dir=r")
    for prefix in ("episode", "eval"):
        assert [rows("r")[0][f"{prefix}/info/{key}"] for key in ("age", "cost", "arm.speed")] == [6, 7, 6]
    assert column("r", "episode/info/fraction") == [0, 0.25, 0.5, 0.75]
    assert column("r", "eval/info/fraction") == [1] * 4


def test_success_needs_no_setting_and_an_episode_that_is_silent_has_failed():
    train(f"{REPORTS} eval.episodes=40 run_dir=r")
    first = rows("r")[0]
    # In the first rollout, only a lucky episode is paid: 1 for each of its steps.
    assert 0 < first["eval/success_rate"] < 1 and first["episode/success_rate"] == pytest.approx(
        first["episode/return"] / 3
    )
    train(f"{REPORTS} env=toy_envs:Counter run_dir=silent")
    assert "episode/success_rate" not in rows("silent")[0]


@pytest.mark.parametrize(
    "env",
    [
        "simulators:Passes env.backend=sync",
        *(f"simulators:vector env.kwargs={{env:simulators:Passes,mode:{mode}}}" for mode in ("NextStep", "SameStep")),
    ],
)
def test_extremes_are_logged_and_so_is_a_success_that_does_not_last(env):
    info = "log.info={depth:max,height:min} eval.metric=success_once"
    result = train(f"{SMALL['a2c']} env={env} {info} env.num_envs=1 algo.horizon=9 total_steps=8 run_dir=r")
    for prefix in ("episode", "eval"):
        found = [rows("r")[0][f"{prefix}/{name}"] for name in ("info/depth", "info/height", *SUCCESS_MEASURES)]
        assert found == [-2, 2, 0, 0.5]
    assert result["score"] == 0.5


def test_a_team_succeeds_once_by_the_share_of_its_agents_that_ever_did():
    tally = InfoTally({})
    for successes in ([1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]):
        tally.add([{"is_success": success} for success in successes])
    assert tally.result() == {"success_rate": 0.25, "success_once": 0.75}


@pytest.mark.parametrize(("goal", "best"), [("min", 24), ("max", 48)])
def test_the_metric_picks_the_best_checkpoint(goal, best, cli):
    result = cli(f"{QUICK} {ERROR} eval.goal={goal} run_dir=r")
    assert read_checkpoint("r/checkpoints/best.safetensors")["steps"] == best
    assert "and info/error 0.5. Next" in result.out and "info/error 0.25" in result.out
    assert (summary("r")["metric"], summary("r")["score"]) == ("info/error", 0.5)
    assert re.search(rf"at step {best}:.*info/error +0.5 ", cli("eval r at=best").out, re.DOTALL)


def test_another_metric_starts_the_search_for_the_best_afresh():
    train(f"{ERROR} log.info=[error,age] eval.metric=info/age stop_at_step=12 run_dir=r")
    train(f"{ERROR} stop_at_step=24 run_dir=r")
    assert read_checkpoint("r/checkpoints/best.safetensors")["score"] == 0


def test_stop_at(cli):
    line = f"{ERROR} eval.goal=min run_dir=r"
    assert train(f"{line} stop_at=0.1")["steps"] == 24
    assert "give stop_at=null" in cli("resume r").out
    assert cli("resume r stop_at=null").code == 0 and summary("r")["steps"] == 48


AGE = f"-m {QUICK} {REPORTS} total_steps=12 log.info=[age] eval.metric=info/age eval.goal=min"


def test_a_grid_and_its_report_rank_by_it(cli, in_process):
    result = cli(f"{AGE} env.kwargs.offset=5,1 run_dir=s")
    assert re.search(r"offset=1 +eval info/age +1 +0 +4 .*offset=5 +eval info/age +1 +0 +8 ", result.out, re.DOTALL)
    cli("report s")
    groups = list(csv.DictReader(Path("report/groups.csv").read_text().splitlines()))
    assert [(row["metric"], float(row["mean"])) for row in groups] == [("eval info/age", 4), ("eval info/age", 8)]


def test_a_search_is_scored_by_it(cli, in_process):
    line = f"{AGE} env.kwargs.offset='int(interval(0,999))' search.trials=3 search.seeds=1 run_dir=s"
    result = cli(line)
    offsets = [summary(path)["score"] - 3 for path in Path("s").glob("trial-*")]
    assert (
        result.code == 0
        and f"offset: {min(offsets):.0f}\n" in Path("s/best.yaml").read_text()
        and min(offsets) < max(offsets)
    )
    assert "another eval.goal" in cli(f"{line} eval.goal=max").err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "log.info=[agee]",
            "no episode has given info['agee'] yet, which log.info names. The env's info has: age, arm.speed",
        ),
        ("eval.metric=success_rate env.kwargs.succeeds=false", "no episode has given is_success or success yet"),
        ("eval.metric=team_return", "team_return is not logged"),
        (
            "eval.metric=age",
            "eval.metric=age is never logged. Choose from: length, rating, return, return_std, success_once",
        ),
        ("log.info=[name]", "info['name'] should be one number for each env, but is 'text'"),
        ("log.info.age=median", "should be last, sum, mean, max or min"),
        ("+wrappers.normalize_observation.only=train", "is part of the policy"),
        (
            "+wrappers.frame_stack.only=eval",
            "the env that evaluates it: observation was Box(1) in training, and is Box(4x1) here",
        ),
    ],
)
def test_a_measure_or_a_wrapper_that_cannot_work_is_named_once(line, message, cli):
    result = cli(f"{QUICK} {REPORTS} {line}")
    assert (result.out + result.err).count(message) == 1


def test_evaluation_can_have_its_own_arguments_and_wrappers(cli):
    wrappers = " ".join(
        f"wrappers.{phase}={{_target_:research_envs:AddsToInfo,key:{phase},only:{phase}}}"
        for phase in ("train", "eval")
    )
    train(f"{REPORTS} env.kwargs.offset=10 eval.kwargs.offset=20 {wrappers} log.info=[age,train,eval] run_dir=r")
    found = {tag: value for tag, value in rows("r")[0].items() if "/info/" in tag and "random" not in tag}
    assert found == {"episode/info/age": 13, "episode/info/train": 1, "eval/info/age": 23, "eval/info/eval": 1}
    for change, age in (("", 23), ("env.kwargs.offset=30", 33), ("eval.kwargs.offset=40", 43)):
        assert re.search(rf"info/age +{age}\.0 ", cli(f"eval r {change}").out)


@pytest.mark.parametrize("backend", ["sync", slow("async")])
def test_a_curriculum_that_follows_the_progress_resumes_exactly(backend, capsys):
    line = (
        f"{SMALL['a2c']} env=research_envs:Reports env.backend={backend} env.reseed_every=20 log.info={{fraction:sum}}"
    )
    assert_resumes_exactly(line, capsys)
    assert column("killed", "episode/info/fraction") == column("whole", "episode/info/fraction")


def test_a_run_can_start_from_any_checkpoint_of_another():
    train(f"{ERROR} eval.goal=min wrappers=mujoco checkpoint.every=12 run_dir=a@b")
    for at, steps in (("", 48), ("@best", 24), ("@36", 36)):
        train(f"{REPORTS} wrappers=mujoco total_steps=12 init_from=a@b{at} run_dir=from{steps}")
        weights = read_checkpoint(f"from{steps}/checkpoints/best.safetensors")["weights"]
        assert weights["normalize_observation.moments.vector.count"] == steps + 12
    with pytest.raises(InputError, match=r"has no checkpoint 5\. Choose from: latest, best, 36, 48"):
        train(f"{REPORTS} init_from=a@b@5")
