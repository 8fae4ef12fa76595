"""Failed seeds count against their setting in a sweep's ranking."""

import re
from pathlib import Path

import pytest
from harness import QUICK, SMALL, InProcess, rows

from rltrain.runs.folder import RunFolder

LINE = f"-m {QUICK} {SMALL['a2c']} env=toy_envs:Counter env.backend=sync total_steps=32 eval.every=16 run_dir=s"


def spoil(folder, ending):
    if ending == "no final score":
        assert len(rows(folder.path)) == 2
        folder.metrics_file.write_text(folder.metrics_file.read_text().splitlines()[0] + "\n")
        folder.write_summary(folder.read_summary() | {"score": None})
    else:
        folder.write_summary(folder.read_summary() | {"status": ending})


@pytest.mark.parametrize(("goal", "best", "other"), [("max", 9, 3), ("min", 3, 9)])
def test_the_best_setting_falls_when_a_seed_fails_but_not_when_it_pauses(
    goal, best, other, cli, in_process, monkeypatch
):
    line = f"{LINE} eval.goal={goal} env.kwargs.length=3,9 seed=0,1"
    cli(line)
    monkeypatch.setattr(InProcess, "run", lambda self, jobs: 0)
    folder = RunFolder(Path("s", f"length-{best}_seed-1"))
    for ending in ("failed", "running", "stopped", "finished", "no final score"):
        spoil(folder, ending)
        ranking = re.findall(r"length=(\d) +eval return +[\d/]+ +\d +([\d.]+)", cli(line).out)
        expected = [(best, best), (other, other)] if ending in ("stopped", "finished") else [(other, other), (best, 6)]
        assert [(int(length), float(mean)) for length, mean in ranking] == expected, ending


def test_a_trial_whose_final_evaluation_has_no_score_fails(cli, in_process, monkeypatch):
    def run_and_spoil(self, jobs, run=InProcess.run):
        run(self, jobs)
        spoil(jobs[0].folder, "no final score")
        return 0

    monkeypatch.setattr(InProcess, "run", run_and_spoil)
    result = cli(f"{LINE} algo.lr='interval(1e-4,1e-3)' search.trials=1 search.seeds=1")
    assert result.code == 1 and "failed: it ended with no eval/return" in result.out


def test_finished_jobs_are_ranked_by_the_metric_and_goal_that_the_command_gives(cli, in_process):
    line = f"{LINE} env.kwargs.length=3,9"
    cli(line)
    out = cli(f"{line} eval.metric=length eval.goal=min").out
    assert re.findall(r"length=(\d) +eval/length", out) == ["3", "9"]
