"""`rltrain report FOLDER...`"""

import io
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from rltrain.analysis import curves
from rltrain.analysis.groups import Group, group_runs, rename_groups
from rltrain.analysis.page import render_page
from rltrain.analysis.runs import StoredRun, compare_by, find_runs
from rltrain.analysis.tables import HOW_FAILURES_COUNT, as_csv, difference_table, group_table, run_row, run_table
from rltrain.cli.arguments import folders_and_options
from rltrain.cli.outputs import PAGE, ReportFolder, curve_files
from rltrain.errors import InputError
from rltrain.schema import Fraction, Schema, Text
from rltrain.system.terminal import say, show, table

# With more runs than this, the terminal lists only those that failed or are left out.
MAX_LISTED = 30
_AXES = {"steps": curves.STEPS, "time": curves.SECONDS}
_COLUMNS = "env settings runs left_out mean mean_low mean_high std iqm iqm_low iqm_high steps seconds metric failed"


class Options(Schema):
    out: str = "report"
    metric: Text | None = None
    goal: Literal["max", "min"] | None = None
    labels: list[Text] | dict[Text, Text] | None = None
    smooth: Annotated[Fraction, Field(lt=1)] = 0.0
    x: Literal["steps", "time"] | None = None
    by_code: bool = True

    @field_validator("labels", mode="before")
    @classmethod
    def _one_or_several(cls, labels: Any) -> Any:
        return labels if isinstance(labels, list | dict | None) else [labels]


def run(arguments: list[str]) -> int:
    folders, values = folders_and_options(arguments)
    options = Options.parse(values)
    out = Path(options.out).expanduser()
    if not folders:
        raise InputError("report needs a folder of runs: rltrain report FOLDER... [out=report]")
    axes = {name: axis for name, axis in _AXES.items() if options.x in (None, name)}
    report = ReportFolder(out, ["runs.csv", "groups.csv", *(file for name in axes for file in curve_files(name))])
    runs = find_runs(folders)
    groups = _group(runs, folders, options)

    if listed := [run for run in runs if run.note or len(runs) <= MAX_LISTED]:
        show(table(*run_table(listed)))
    say(", ".join(f"{count} {status}" for status, count in Counter(run.status for run in runs).items()) + "\n")
    show(table(*group_table(groups)))
    if (differences := difference_table(groups)).rows:
        say("")
        show(table(*differences))
    if any(group.failed for group in groups):
        say(f"\n{HOW_FAILURES_COUNT}")

    files = {
        "runs.csv": as_csv([run_row(run) for run in runs]),
        "groups.csv": as_csv([group.row for group in groups], _COLUMNS.split()),
    }
    figures = _save_curves(groups, axes, options.smooth, files)
    files[PAGE] = render_page(folders, groups, runs, figures).encode(errors="backslashreplace")
    report.write(files)
    say(f"\nWrote {out / PAGE}, with the tables and curves as CSV and the figures as PNG and PDF beside it.")
    return 0


def _group(runs: list[StoredRun], folders: list[str], options: Options) -> list[Group]:
    labels = options.labels
    if options.metric:
        compare_by(runs, options.metric)
    if isinstance(labels, list):
        if len(labels) != len(folders):
            raise InputError(
                f"labels has {len(labels)} names, and needs one for each folder: {len(folders)}. "
                "To rename groups within a folder, write 'labels={ppo:PPO,sac:SAC}'."
            )
        if empty := sorted(set(range(len(folders))) - {run.source for run in runs}):
            raise InputError(f"{folders[empty[0]]} has no runs of its own to label {labels[empty[0]]}. Leave it out.")
        for run in runs:
            run.label = labels[run.source]
    groups = group_runs(runs, options.goal, options.by_code)
    if isinstance(labels, dict):
        rename_groups(groups, labels)
    return groups


def _save_curves(groups: list[Group], axes: dict[str, int], smooth: float, files: dict[str, bytes]) -> dict[str, bytes]:
    """Add the curves to `files`. Return each figure as SVG, by its title on the page."""
    figures = {}
    for name, axis in axes.items():
        if rows := curves.curve_rows(groups, axis, smooth):
            data, png, pdf = curve_files(name)
            files[data] = as_csv(rows)
            with curves.style():
                figure = curves.draw(groups, axis, smooth)
                figures[f"Score by {name}"] = _render(figure, "svg")
                figure.set_layout_engine("none")
                files |= {png: _render(figure, "png"), pdf: _render(figure, "pdf")}
    return figures


def _render(figure: Any, kind: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=kind)
    return file.getvalue()
