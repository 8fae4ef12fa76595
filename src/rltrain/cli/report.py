"""`rltrain report FOLDER...`"""

import io
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from rltrain.analysis import curves
from rltrain.analysis.groups import Group, group_runs, rename_groups
from rltrain.analysis.page import render_page
from rltrain.analysis.runs import Run, compare_by, find_runs
from rltrain.analysis.spreadsheet import write_csv
from rltrain.analysis.tables import HOW_FAILURES_COUNT, group_table, run_row, run_table
from rltrain.cli.arguments import folders_and_options
from rltrain.errors import InputError
from rltrain.runs.files import write_atomically
from rltrain.schema import Fraction, Schema, Text
from rltrain.system.terminal import say, show, table

# With more runs than this, the terminal lists only those that failed or are left out.
MAX_LISTED = 30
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
    runs = find_runs(folders)
    groups = _group(runs, folders, options)

    if listed := [run for run in runs if run.note or len(runs) <= MAX_LISTED]:
        show(table(*run_table(listed)))
    say(", ".join(f"{count} {status}" for status, count in Counter(run.status for run in runs).items()) + "\n")
    show(table(*group_table(groups)))
    if any(group.failed for group in groups):
        say(f"\n{HOW_FAILURES_COUNT}")

    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create {out}: {error.strerror}. Choose another with out=.") from error
    write_csv(out / "runs.csv", [run_row(run) for run in runs])
    write_csv(out / "groups.csv", [group.row for group in groups], _COLUMNS.split())
    page = render_page(folders, groups, runs, _save_curves(groups, out, options))
    write_atomically(out / "report.html", page.encode(errors="backslashreplace"))
    say(f"\nWrote {out / 'report.html'}, with the tables and curves as CSV and the figures as PNG and PDF beside it.")
    return 0


def _group(runs: list[Run], folders: list[str], options: Options) -> list[Group]:
    labels = options.labels
    if options.metric:
        compare_by(runs, options.metric)
    if isinstance(labels, list):
        if len(labels) != len(folders):
            raise InputError(
                f"labels has {len(labels)} names, and needs one for each folder: {len(folders)}. "
                "To rename groups within a folder, write 'labels={ppo:PPO,sac:SAC}'."
            )
        if empty := sorted(set(range(len(folders))) - {each.source for each in runs}):
            raise InputError(f"{folders[empty[0]]} has no runs of its own for {labels[empty[0]]}. Leave it out.")
        for each in runs:
            each.label = labels[each.source]
    groups = group_runs(runs, options.goal, options.by_code)
    if isinstance(labels, dict):
        rename_groups(groups, labels)
    return groups


def _save_curves(groups: list[Group], out: Path, options: Options) -> dict[str, bytes]:
    """Returns each figure as SVG, for the page."""
    figures = {}
    for name, axis in (("steps", curves.STEPS), ("time", curves.SECONDS)):
        *paths, data = [out / f"curves_by_{name}.{suffix}" for suffix in ("png", "pdf", "csv")]
        for path in (*paths, data):  # an earlier report's curves must not pass for these
            path.unlink(missing_ok=True)
        if options.x in (None, name) and (rows := curves.curve_rows(groups, axis, options.smooth)):
            write_csv(data, rows)
            with curves.style():
                figure = curves.draw(groups, axis, options.smooth)
                svg = io.BytesIO()
                figure.savefig(svg, format="svg")
                figure.set_layout_engine("none")
                for path in paths:
                    figure.savefig(path)
            figures[f"Score by {name}"] = svg.getvalue()
    return figures
