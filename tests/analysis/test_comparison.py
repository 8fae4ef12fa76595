"""Differences, baselines, stored evaluations, figures and tables for papers, on runs written by hand."""

import json
import re
import shutil
import subprocess
from html import unescape
from pathlib import Path

import numpy as np
import pytest
import yaml
from markdown_it import MarkdownIt
from test_report import change, fake_run, table

from rltrain.analysis.comparison import compare
from rltrain.analysis.curves import SECONDS, STEPS
from rltrain.analysis.figures import choose_pens, draw, draw_final_scores
from rltrain.analysis.groups import group_runs
from rltrain.analysis.runs import find_runs
from rltrain.analysis.scoring import scored_by_evaluation, scored_by_tag
from rltrain.runs.evaluations import StoredEvaluation, evaluation_file
from rltrain.runs.folder import RunFolder

T_OF_THREE_SEEDS = 4.3027
HOSTILE = [
    r"\input{/etc/hostname} & 100% #1 $x_1^2$ ~ } ^^5c \\",
    "[1cm] <script>alert(1)</script> | *a* `b` _c_ [d](e) ![f](g) &amp; http://h.example",
    "*\n\n-- ''q'' \"é\" λ=0.9 中 😀 ð \x1b[31m",
]


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr("rltrain.cli.report._save_curves", lambda *_: {})


def log(name, **values):
    with open(f"runs/{name}/metrics.jsonl", "a") as file:
        file.write("\n" + json.dumps({"step": 200, "time/seconds": 20} | values))


def seeds(algo, scores, logged=None, config=None, **keywords):
    for seed, score in enumerate(scores):
        fake_run(name := f"{algo}{len(list(Path().glob('runs/*')))}", score, seed, **keywords)
        settings = {"algo": {"name": algo, "kind": algo}, "eval": {"episodes": 10, "metric": "return"}}
        change(name, "config.yaml", **settings | (config or {}))
        log(name, **logged or {})


def store(name, returns, conditions=None, baselines=None):
    file = evaluation_file(RunFolder(f"runs/{name}"), "winter")
    file.parent.mkdir()
    episodes = {"return": returns, "info/cost": [None, 3]}
    file.write_bytes(StoredEvaluation(100, conditions or {"seed": 1}, episodes, baselines or {}).to_bytes())


def differences():
    rows = table("differences.csv")
    return {(row["settings"], row["versus"]): float(row["difference"]) for row in rows}


def comparison():
    return compare(group_runs(find_runs(["runs"])))


def labels():
    return [group.label for group in comparison().groups]


def test_groups_and_baselines_are_compared_with_the_best_or_with_the_one_that_is_named(cli, no_figures):
    seeds("ppo", [1, 2, 3], {"baseline/rule/return": 99, "baseline/rule/return_std": 50})
    seeds("sac", [4, 5, 6], {"baseline/rule/return": 1})
    for name in ("ppo0", "ppo1", "ppo2"):
        log(name, **{"baseline/rule/return": 1})
    out = cli("report runs").out
    assert differences() == {("ppo", "sac"): -3, ("rule (baseline)", "sac"): -4}
    margins = [float(row["difference_high"]) - float(row["difference"]) for row in table("differences.csv")]
    assert margins == pytest.approx([2.7764 * (2 / 3) ** 0.5, T_OF_THREE_SEEDS / 3**0.5], 1e-4)
    assert re.search(r"ppo +sac +eval return +-3 +\[-5.27, -0.733\]", out)
    assert [(row["settings"], row["mean"], row["mean_low"]) for row in table("baselines.csv")] == [
        ("rule (baseline)", "1.0", "")
    ]
    assert len(table("groups.csv")) == 2 and "rule (baseline)" in Path("report/report.html").read_text()
    assert Path("report/table.md").read_text().splitlines()[2:5] == [
        "| sac | 3 | 200 | 5.00 ± 2.48 | reference |",
        "| ppo | 3 | 200 | 2.00 ± 2.48 | -3.00 ± 2.27 |",
        "| rule (baseline) | - | - | 1.00 | -4.00 ± 2.48 |",
    ]
    cli("report runs versus=rule")
    assert differences() == {("sac", "rule (baseline)"): 4, ("ppo", "rule (baseline)"): 1}
    assert "The names are: sac; ppo; rule (baseline)" in cli("report runs versus=dqn").err


def test_an_ambiguous_reference_is_refused(cli, no_figures):
    fake_run("a", 1, lr=1)
    fake_run("b", 2, lr=2)
    assert "fits several" in cli("report runs versus=ppo").err
    assert cli("report runs \"versus='algo.lr=1'\"").code == 0
    assert differences() == {("ppo algo.lr=2", "ppo algo.lr=1"): 1}


def test_scores_on_other_episodes_are_named_so_and_never_subtracted(cli, no_figures):
    for algo, score, episodes, rule in [("ppo", 1, 0, 10), ("sac", 2, 0, 10), ("dqn", 5, 7, 20)]:
        settings = {"episodes": 10, "metric": "return", "seed": episodes}
        seeds(algo, [score], {"baseline/rule/return": rule}, {"eval": settings})
    cli("report runs")
    assert differences() == {
        ("ppo eval.seed=0", "sac eval.seed=0"): -1,
        ("rule (baseline) eval.seed=0", "sac eval.seed=0"): 8,
        ("rule (baseline) eval.seed=7", "dqn eval.seed=7"): 15,
    }


def test_several_metrics_have_their_own_goals_and_one_reference(cli, no_figures):
    seeds("ppo", [1, 2], {"eval/info/cost": 3, "loss/mine": 1})
    seeds("sac", [5, 6], {"eval/info/cost": 7})
    assert cli("report runs metric=[return,info/cost,loss/mine,eval/return] goal=[max,min,min,max]").code == 0
    assert [(row["settings"], row["mean"], row["failed"]) for row in table("groups.csv")] == [
        *[("sac", "5.5", "0"), ("ppo", "1.5", "0"), ("ppo", "3.0", "0"), ("sac", "7.0", "0")],
        *[("ppo", "1.0", "0"), ("sac", "", "0")],
    ]
    assert [(row["versus"], row["difference"]) for row in table("differences.csv")] == [("sac", "-4.0")] * 2
    assert "one for each metric" in cli("report runs goal=[max,min]").err


def test_a_stored_evaluation_gives_the_scores_and_its_conditions_split_groups(cli):
    seeds("ppo", [0] * 5, {"baseline/other/return": 1})
    change("ppo1", "config.yaml", eval={"episodes": 3, "metric": "return", "seed": 5})  # of no concern here
    change("ppo4", "summary.json", status="failed")
    store("ppo0", [1, 3], baselines={"rule": {"return": [0, 1]}})
    store("ppo1", [4, 6], baselines={"rule": {"return": [0, 1]}})
    store("ppo2", [9, 9], {"seed": 2})
    assert "it has no evaluation named winter" in cli("report runs eval=winter").out
    keys = "settings", "metric", "runs", "failed", "mean", "steps"
    assert [[row[key] for key in keys] for row in table("groups.csv")] == [
        ["ppo episodes.seed=2", "winter return", "1", "0", "9.0", "100.0"],
        ["ppo episodes.seed=1", "winter return", "3", "1", "3.0", "100.0"],
    ]
    assert differences() == {("rule (baseline) episodes.seed=1", "ppo episodes.seed=1"): -2.5}
    found = compare(group_runs(scored_by_evaluation(find_runs(["runs"]), "winter", None)))
    (axes,) = draw_final_scores(found, choose_pens(found, {})).axes
    dots, interval, mean, baseline = (list(line.get_ydata()) for line in axes.lines[3:])
    assert (dots, mean, baseline) == ([2, 5, 2], [3], [0.5, 0.5]) and Path("report/scores.pdf").exists()
    assert interval == pytest.approx([3 - T_OF_THREE_SEEDS, 3 + T_OF_THREE_SEEDS], 1e-3)
    cli("report runs eval=winter metric=info/cost")
    assert {row["mean"] for row in table("groups.csv")} == {"3.0"}
    assert "Did you mean winter?" in cli("report runs eval=wintr").err
    assert "Did you mean info/cost?" in cli("report runs eval=winter metric=info/cst").err
    assert "has no curves" in cli("report runs eval=winter smooth=0.5").err


def test_names_show_the_budget_and_not_how_often_a_run_was_evaluated():
    typed = ["total_steps", "eval.every", "eval.baselines"]
    for algo, steps, every in [("ppo", 100, 10), ("ppo", 200, 20), ("sac", 50, 5)]:
        settings = {"episodes": 10, "every": every, "baselines": [str(every)]}
        seeds(algo, [steps], config={"total_steps": steps, "eval": settings}, typed=typed)
    change("sac2", "summary.json", changes=[{"step": 5, "key": "eval.every", "from": 1, "to": 5}])
    assert labels() == ["ppo total_steps=200", "ppo total_steps=100", "sac total_steps=50"]
    shutil.rmtree("runs/ppo0")
    assert labels() == ["ppo total_steps=200", "sac total_steps=50"]


def test_few_seeds_are_drawn_one_by_one_and_a_baseline_is_a_line():
    seeds("ppo", [2, 4, 12], {"baseline/rule/return": 7})
    seeds("sac", [1, 2, 3, 4, 5])
    (axes,) = draw(comparison(), STEPS).axes
    assert [line.get_ydata()[-1] for line in axes.lines] == [6, 2, 4, 12, 3, 7]
    (band,) = axes.collections
    assert band.get_paths()[0].vertices[:, 1].max() == pytest.approx(3 + 2.7764 * 0.5**0.5, 1e-4)
    assert [text.get_text() for text in axes.get_legend().texts] == ["ppo (n=3)", "sac (n=5)", "rule (baseline)"]


def test_offline_runs_have_a_panel_of_gradient_steps():
    for algo in ("ppo", "bc", "mine"):
        seeds(algo, [1])
    change("mine2", "summary.json", offline=True)
    panels = {axes.get_xlabel(): len(axes.lines) for axes in draw(comparison(), STEPS).axes}
    assert panels == {"Environment steps": 1, "Gradient steps": 2}
    assert len(draw(comparison(), SECONDS).axes) == 1


def test_a_group_keeps_its_colour_whatever_its_rank_or_panel(cli):
    for index, algo in enumerate("abcdefghij"):
        seeds(algo, [index], {"eval/length": -index}, env="Ant" if index < 5 else "Hopper")
    seeds("j", [0], {"eval/length": 1}, env="Ant")
    pens = {}
    for metric in ("return", "length"):
        for axes in draw(compare(group_runs(scored_by_tag(find_runs(["runs"]), metric))), STEPS).axes:
            for line, text in zip(axes.lines, axes.get_legend().texts):
                pens.setdefault(text.get_text(), set()).add((line.get_color(), line.get_linestyle()))
    assert [len(used) for used in pens.values()] == [1] * 10 and len(set.union(*pens.values())) == 10
    assert choose_pens(comparison(), {"c": "red"})["c"]["color"] == "red"
    assert "no colour" in cli("report runs colors={c:rde}").err


def test_a_difference_from_a_baseline_that_drew_its_own_episodes_has_its_uncertainty():
    seeds("ppo", [4, 5, 6])
    for seed in range(3):
        log(f"ppo{seed}", **{"baseline/random/return": seed + 1})
    (difference,) = comparison().differences
    assert np.isclose(difference.row["difference_high"], -3 + 2.7764 * (2 / 3) ** 0.5, 1e-3)


def hostile_report(cli):
    for index, name in enumerate(HOSTILE):
        for seed in range(2):
            fake_run(f"{index}-{seed}", 1000 * index - seed, seed, env=HOSTILE[0])
            config = Path(f"runs/{index}-{seed}/config.yaml")
            config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | {"algo": {"name": name}}))
    assert cli("report runs").code == 0


def test_names_stay_text_in_markdown(cli, no_figures):
    hostile_report(cli)
    html = MarkdownIt().enable("table").render(Path("report/table.md").read_text())
    assert set(re.findall(r"<(\w+)", html)) == {"table", "thead", "tbody", "tr", "th", "td", "p"}
    names = [unescape(name) for name in re.findall(r'<td style="text-align:left">(.*)</td>', html)]
    assert names == ["* -- ''q'' \"é\" λ=0.9 中 😀 ð ?[31m", HOSTILE[1], HOSTILE[0]]


def test_names_stay_text_in_latex(cli, no_figures):
    hostile_report(cli)
    text = Path("report/table.tex").read_text()
    assert r"\textbackslash{}input\{/etc/hostname\} \& 100\% \#1 \$x\_1\textasciicircum{}2\$" in text
    assert "\n{[}1cm{]}" in text and "\n{*} -{}-" in text and r"$1{,}999.5 \pm 6.4$" in text
    if shutil.which("pdflatex"):
        packages = r"\documentclass{article}\usepackage{booktabs,graphicx}"
        Path("paper.tex").write_text(packages + r"\begin{document}\input{report/table.tex}\end{document}")
        result = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True, input=b"")
        assert result.returncode == 0 and b"Overfull" not in result.stdout, result.stdout


def test_baselines_that_only_share_a_name_stay_apart_and_one_of_an_earlier_task_is_dropped():
    seeds("ppo", [2, 4], {"baseline/act/return": 7})
    seeds("sac", [3, 5], {"baseline/act/return": 1})
    assert sorted(each.scores.tolist() for each in comparison().baselines) == [[1], [7]]
    for name in ("sac2", "sac3"):
        change(name, "summary.json", scored_since=1000)
    assert [each.label for each in comparison().baselines] == ["act (baseline)"]
