"""The report, on runs whose results are written by hand."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
import yaml

from rltrain.analysis.curves import SECONDS, STEPS, curve
from rltrain.analysis.groups import group_runs
from rltrain.analysis.runs import find_runs
from rltrain.runs.folder import RunFolder


def fake_run(name, score, seed=0, status="finished", pace=1, typed=(), env="Hopper", **algo):
    folder = Path("runs", name)
    folder.mkdir(parents=True)
    config = {"format_version": 1, "seed": seed, "threads": seed, "algo": {"name": "ppo"} | algo, "env": {"name": env}}
    (folder / "config.yaml").write_text(yaml.safe_dump(config | {"eval": {"episodes": 10}}))
    result = {"status": status, "steps": 200, "seconds": 20, "eval_return": score, "typed_keys": list(typed)}
    (folder / "summary.json").write_text(json.dumps(result | {"error": "Traceback\nit <i>broke</i>"}))
    lines = [{"step": 100 * n, "time/seconds": 10 * n * pace, "eval/return": score * n / 2} for n in (1, 2)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 3')


def table(name):
    with open(Path("report", name), newline="") as file:
        return list(csv.DictReader(file))


def test_statistics_equal_values_worked_out_by_hand(cli):
    for seed, score in enumerate([100, 1, 2, 3, 4, 5, 6, -41]):
        fake_run(f"a{seed}", score, seed)
    fake_run("paused", 1000, 8, "stopped")
    fake_run("copy", 100, 0)
    fake_run("broken", 0)
    Path("runs/broken/config.yaml").write_text("[")
    result = cli("report runs runs/a0")
    (group,) = table("groups.csv")
    assert [float(group[key]) for key in ("runs", "left_out", "mean", "iqm")] == [8, 2, 10, 3.5]
    assert float(group["std"]) == pytest.approx(((90**2 + 81 + 64 + 49 + 36 + 25 + 16 + 51**2) / 7) ** 0.5)
    left_out = {Path(row["run"]).name: row["status"] for row in table("runs.csv") if row["left_out_because"]}
    assert left_out == {"paused": "stopped", "copy": "finished", "broken": "unreadable"}
    page = Path("report/report.html").read_text()
    assert all(f"runs/{name}" in text for name in left_out for text in (result.out, page))
    assert not re.search(r"(src|href)=\"(?!data:)|<script", page) and page.count("data:image/svg") == 2
    for axis in ("steps", "time"):
        assert Path(f"report/curves_by_{axis}.png").read_bytes()[1:4] == b"PNG"
        assert Path(f"report/curves_by_{axis}.pdf").read_bytes()[:4] == b"%PDF"


def test_groups_are_named_by_the_settings_that_tell_them_apart():
    fake_run("a", 1, lr=0.1, epochs=3, typed=["algo.lr"])
    fake_run("b", 3, lr=0.2, epochs=4, typed=["algo.lr"])
    fake_run("c", 5, seed=1, lr=0.2, epochs=4, typed=["algo.lr"])
    fake_run("e", 9, env="Ant")
    groups = [(group.env, group.label, group.row["mean"]) for group in group_runs(find_runs(["runs"]))]
    assert groups == [("Ant", "ppo", 9), ("Hopper", "ppo algo.lr=0.2", 4), ("Hopper", "ppo algo.lr=0.1", 1)]


def test_every_key_that_differs_is_shown(cli):
    for name, beta, lr, epochs in [("a", 1, 0.1, 3), ("b", 2, 0.9, 4)]:
        fake_run(name, beta, beta=beta, lr=lr, epochs=epochs, gamma=0.5, typed=["algo.beta", "algo.lr", "algo.gamma"])
    out = cli("report runs x=steps").out
    assert [row["settings"] for row in table("groups.csv")] == [
        "ppo algo.beta=2 algo.lr=0.9",
        "ppo algo.beta=1 algo.lr=0.1",
    ]
    for text in (out, Path("report/report.html").read_text()):
        assert re.search(r"algo.lr=0.9(\s+|</td><td>)algo.epochs=4(\n|</td>)", text) and "gamma" not in text


def test_curves_cover_only_what_every_run_covers():
    fake_run("a", 4)
    fake_run("b", 8, seed=1, pace=1.5)
    (group,) = group_runs(find_runs(["runs"]))
    assert [part.tolist() for part in curve(group, STEPS)] == [[100, 200], [[2, 4], [4, 8]]]
    points, returns = curve(group, SECONDS)
    assert points.tolist() == [15, 20] and np.allclose(returns, [[3, 4], [4, 4 + 4 / 3]])


def test_user_text_is_escaped_in_the_page_the_terminal_and_the_csv(cli, monkeypatch):
    fake_run("<b>=1+1", -1, env="=cmd|[red]$x^$")
    fake_run("=1+1", 2, seed=1, status="failed")
    monkeypatch.chdir("runs")
    out = cli("report '<b>=1+1' =1+1").out
    page = Path("report/report.html").read_text()
    assert "<b>=1+1" in out and "[red]" in out
    assert "&lt;b&gt;=1+1" in page and "<b>" not in page and "<i>" not in page
    assert [(row["run"], row["env"], row["eval_return"]) for row in table("runs.csv")] == [
        ("<b>=1+1", "'=cmd|[red]$x^$", "-1"),
        ("'=1+1", "Hopper", "2"),
    ]


def test_links_are_followed_and_a_loop_of_links_ends():
    fake_run("a", 1)
    Path("chosen").mkdir()
    Path("chosen/link").symlink_to("../runs/a")
    Path("chosen/loop").symlink_to(".")
    assert [run.path for run in find_runs(["chosen"])] == [Path("chosen/link")]


def test_nothing_to_report_is_explained(cli):
    assert "no runs in" in cli("report .").err and "not a folder" in cli("report nowhere").err
    assert not Path("report").exists()


def with_losses(name, losses, **keywords):
    fake_run(name, 1, **keywords)
    lines = [{"step": 10 * n, "time/seconds": n, "loss/mine": loss} for n, loss in enumerate(losses, 1)]
    with open(f"runs/{name}/metrics.jsonl", "w") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


def test_any_tag_is_compared_smoothed_labelled_and_written_out(cli):
    with_losses("a/0", [7, 1, 10])
    with_losses("a/1", [7, 1, 3], seed=1)
    with_losses("b/0", [1, 1, 1])
    fake_run("b/1", 1, seed=1)
    assert cli("report runs/a runs/b metric=loss/mine smooth=0.5 x=time 'labels=[Theirs,=Ours]'").code == 0
    groups = [(row["settings"], float(row["mean"]), row["failed"]) for row in table("groups.csv")]
    assert groups == [("Theirs", 6.5, "0"), ("'=Ours", (1 + 10) / 2, "1")]
    # (7/2 + 1) / 1.5 = 3, and then (7/4 + 1/2 + 10) / 1.75 = 7 for one seed and 3 for the other.
    points = [[float(row[key]) for key in ("seconds", "mean", "mean_high")] for row in table("curves_by_time.csv")[:3]]
    assert np.allclose(points, [[1, 7, 7], [2, 3, 3], [3, 5, 5 + 12.7062 * 2]])  # Student's t for two seeds
    assert not list(Path("report").glob("*steps*"))
    assert "Did you mean loss/mine?" in cli("report runs metric=loss/min").err
    assert "one for each folder: 1" in cli("report runs labels=[a,b]").err


def test_labels_rename_groups_and_a_users_algorithm_is_named_by_its_class(cli):
    fake_run("a", 3, kind="ppo")
    fake_run("b", 2, kind="mine:MyPPO", lr=1)
    fake_run("c", 1, kind="mine:MyPPO", lr=2)
    assert cli("report runs metric=return goal=min x=steps labels={ppo:PPO,MyPPO:Ours}").code == 0
    assert [row["settings"] for row in table("groups.csv")] == [
        "Ours (MyPPO algo.lr=2)",
        "Ours (MyPPO algo.lr=1)",
        "PPO",
    ]
    assert "labels has sac" in cli("report runs labels={sac:SAC}").err


def change(name, file, **changes):
    path = Path("runs", name, file)
    path.write_text(json.dumps(yaml.safe_load(path.read_text()) | changes))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("ending", ["failed", "running", "no score", "NaN", "no summary"])
def test_no_kind_of_failure_improves_a_groups_rank(ending, sign):
    for seed, score in enumerate([10, 20, 30]):
        fake_run(f"steady{seed}", sign * score, seed, lr=1)
    for seed in range(3):
        fake_run(f"fragile{seed}", sign * 100, seed, ending if seed == 2 and ending.islower() else "finished", lr=2)
    if ending in ("no score", "NaN"):
        change("fragile2", "summary.json", status="finished", score=None if ending == "no score" else float("nan"))
    if ending == "no summary":
        Path("runs/fragile2/summary.json").unlink()
    steady, fragile = group_runs(find_runs(["runs"]), "max" if sign > 0 else "min")
    assert (steady.label, steady.row["mean"]) == ("ppo algo.lr=1", sign * 20)
    assert [fragile.row[key] for key in ("runs", "failed", "mean")] == [3, 1, sign * (100 + 100 + 10) / 3]
    assert (sign * curve(fragile, STEPS)[1]).tolist() == [[50, 100], [50, 100], [50, 10]]


def test_every_output_shows_a_failed_run_and_a_running_one_is_left_out(cli):
    fake_run("good", 8)
    fake_run("bad", 2, 1, "failed")
    fake_run("live", 0, 2, "running")
    with RunFolder("runs/live").locked():
        out = cli("report runs x=steps").out
    (group,) = table("groups.csv")
    assert [float(group[key]) for key in ("runs", "failed", "left_out", "mean")] == [2, 1, 1, (8 + 2) / 2]
    assert [row["counted_as"] for row in table("runs.csv")] == ["2.0", "8", ""]
    assert [float(row["mean"]) for row in table("curves_by_steps.csv")] == [2.5, 5]
    assert all("counts as 2" in text for text in (out, Path("report/report.html").read_text()))


def test_a_job_that_failed_before_it_began_counts_against_its_own_group():
    for name, hidden, typed in (("default", [64], []), ("wide", [512], ["network.hidden"]), ("early", None, [])):
        fake_run(name, 1, seed=int(name == "early"), typed=typed)
        change(name, "config.yaml", network={"hidden": hidden})
    Path("runs/early/summary.json").write_text('{"status": "failed"}')
    found = [(group.label, group.row["failed"]) for group in group_runs(find_runs(["runs"]))]
    assert found == [("ppo network.hidden=[512]", 0), ("ppo network.hidden=[64]", 1)]


def test_runs_that_recorded_no_code_stand_apart_only_where_the_others_differ():
    fake_run("old", 1)
    fake_run("new", 2, seed=1)
    change("new", "summary.json", code={"maze": "aaaaaa"})
    assert [group.label for group in group_runs(find_runs(["runs"]))] == ["ppo"]
    fake_run("newer", 3, seed=2)
    change("newer", "summary.json", code={"maze": "bbbbbb"})
    labels = [group.label for group in group_runs(find_runs(["runs"]))]
    assert labels == ["ppo maze@bbbbbb", "ppo maze@aaaaaa", "ppo code=unknown"]
    assert len(group_runs(find_runs(["runs"]), by_code=False)) == 1
