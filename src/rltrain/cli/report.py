"""`rltrain report FOLDER...`"""

import math
from collections import Counter
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from rltrain.analysis import curves, figures, paper, tables
from rltrain.analysis.comparison import Comparison, compare
from rltrain.analysis.groups import group_runs, rename_groups
from rltrain.analysis.page import render_page
from rltrain.analysis.runs import StoredRun, find_runs
from rltrain.analysis.scoring import scored_by_evaluation, scored_by_tag
from rltrain.cli.arguments import folders_and_options
from rltrain.cli.outputs import PAGE, SCORE_FIGURES, ReportFolder, curve_files
from rltrain.errors import InputError
from rltrain.schema import Fraction, Schema, Text
from rltrain.system.terminal import say, show, table

# With more runs than this, the terminal lists only those that failed or are left out.
MAX_LISTED = 30
_AXES = {"steps": curves.STEPS, "time": curves.SECONDS}
_COLUMNS = {
    "groups.csv": "env settings runs left_out mean mean_low mean_high std iqm iqm_low iqm_high steps seconds metric "
    "failed over_limit",
    "baselines.csv": "env settings metric mean mean_low mean_high",
    "differences.csv": "env settings versus metric difference difference_low difference_high",
}
_TABLE_FILES = ("runs.csv", *_COLUMNS, "table.md", "table.tex")


class Options(Schema):
    out: str = "report"
    metric: list[Text] = Field([])
    goal: list[Literal["max", "min"]] = Field([])
    eval: list[Text] = Field([])
    versus: Text | None = None
    labels: list[Text] | dict[Text, Text] | None = None
    colors: dict[Text, Text] = Field({})
    smooth: Annotated[Fraction, Field(lt=1)] = 0.0
    x: Literal["steps", "time"] | None = None
    by_code: bool = True

    @field_validator("metric", "goal", "eval", "labels", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return value if isinstance(value, list | dict) else [value]

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if len(self.goal) > 1 and len(self.goal) != len(self.metric):
            raise ValueError("goal takes one value, or one for each metric, as in 'goal=[max,min]'.")
        if self.eval and (unused := sorted(self.model_fields_set & {"smooth", "x"})):
            raise ValueError(f"a stored evaluation has no curves, so leave out {unused[0]} or eval.")
        return self


def run(arguments: list[str]) -> int:
    folders, values = folders_and_options(arguments)
    options = Options.parse({key: value for key, value in values.items() if value is not None})
    out = Path(options.out).expanduser()
    if not folders:
        raise InputError("report needs a folder of runs: rltrain report FOLDER... [out=report]")
    axes = {name: axis for name, axis in _AXES.items() if options.x in (None, name) and not options.eval}
    drawn = SCORE_FIGURES if options.eval else [file for name in axes for file in curve_files(name)]
    report = ReportFolder(out, [*_TABLE_FILES, *drawn])
    found = find_runs(folders)
    if isinstance(options.labels, list):
        _label_by_folder(found, folders, options.labels)
    scorings = _scorings(found, options)
    groups = [group for runs, goal in scorings for group in group_runs(runs, goal, options.by_code)]
    groups.sort(key=lambda group: group.env)
    if isinstance(options.labels, dict):
        rename_groups(groups, options.labels)
    comparison = compare(groups, options.versus)
    pens = figures.choose_pens(comparison, options.colors)

    runs = scorings[0][0]
    _show(runs, comparison, options.versus)
    files = _table_files([run for scored, _ in scorings for run in scored], comparison)
    images = _save_curves(comparison, axes, options.smooth, pens, files)
    if options.eval and any(group.finished for group in groups):
        figure = figures.render(partial(figures.draw_final_scores, comparison, pens))
        files |= dict(zip(SCORE_FIGURES, (figure["png"], figure["pdf"])))
        images["Each seed's score"] = figure["svg"]
    files[PAGE] = render_page(folders, comparison, runs, images).encode(errors="backslashreplace")
    report.write(files)
    beside = "the tables as CSV, Markdown and LaTeX" + ", and the figures as PNG and PDF" * bool(images)
    say(f"\nWrote {out / PAGE}. Beside it are {beside}.")
    return 0


def _label_by_folder(runs: list[StoredRun], folders: list[str], labels: list[str]) -> None:
    if len(labels) != len(folders):
        raise InputError(
            f"labels has {len(labels)} names, and needs one for each folder: {len(folders)}. "
            "To rename groups within a folder, write 'labels={ppo:PPO,sac:SAC}'."
        )
    if empty := sorted(set(range(len(folders))) - {run.source for run in runs}):
        raise InputError(f"{folders[empty[0]]} has no runs of its own to label {labels[empty[0]]}. Leave it out.")
    for run in runs:
        run.label = labels[run.source]


def _scorings(runs: list[StoredRun], options: Options) -> list[tuple[list[StoredRun], str | None]]:
    """Return the runs as each evaluation and metric scores them, with the goal that the user gave for it."""
    metrics: list[Any] = options.metric or [None]
    goals: list[Any] = options.goal or [None]
    scorings = {}
    for name in options.eval or [""]:
        for metric, goal in zip(metrics, cycle(goals)):
            if name:
                scored = scored_by_evaluation(runs, name, metric)
            else:
                scored = scored_by_tag(runs, metric) if metric else runs
            scorings[scored[0].metric] = scored, goal  # a metric that is given twice counts once
    return list(scorings.values())


def _show(runs: list[StoredRun], comparison: Comparison, versus: str | None) -> None:
    groups, baselines, differences = comparison
    if not versus:  # without an interval, a difference adds nothing to the table of means
        differences = [difference for difference in differences if not math.isnan(difference.row["difference_low"])]
    if listed := [run for run in runs if run.note or len(runs) <= MAX_LISTED]:
        show(table(*tables.run_table(listed)))
    say(", ".join(f"{count} {status}" for status, count in Counter(run.status for run in runs).items()) + "\n")
    show(table(*tables.group_table(groups, baselines)))
    for further in (tables.difference_table(differences), tables.unnamed_settings_table(groups)):
        if further.rows:
            say("")
            show(table(*further))
    for note in tables.notes_on_ranking(groups):
        say(f"\n{note}")


def _table_files(runs: list[StoredRun], comparison: Comparison) -> dict[str, bytes]:
    files = {"runs.csv": tables.as_csv([tables.run_row(run) for run in runs])}
    parts: list[list[Any]] = [comparison.groups, comparison.baselines, comparison.differences]
    for (name, columns), entries in zip(_COLUMNS.items(), parts):
        files[name] = tables.as_csv([entry.row for entry in entries], columns.split())
    for_paper = paper.paper_table(comparison)
    for name, write in (("table.md", paper.as_markdown), ("table.tex", paper.as_latex)):
        files[name] = write(for_paper).encode(errors="replace")
    return files


def _save_curves(
    comparison: Comparison, axes: dict[str, int], smooth: float, pens: figures.Pens, files: dict[str, bytes]
) -> dict[str, bytes]:
    """Add the curves to `files`. Return each figure as SVG, by its title on the page."""
    images = {}
    for name, axis in axes.items():
        if rows := curves.curve_rows(comparison.groups, axis, smooth):
            data, png, pdf = curve_files(name)
            figure = figures.render(partial(figures.draw, comparison, axis, smooth, pens))
            files |= {data: tables.as_csv(rows), png: figure["png"], pdf: figure["pdf"]}
            images[f"Score by {name}"] = figure["svg"]
    return images
