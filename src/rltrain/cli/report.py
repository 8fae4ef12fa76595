"""`rltrain report FOLDER...`"""

import io
from collections import Counter
from pathlib import Path

from rltrain.analysis import curves
from rltrain.analysis.page import render_page
from rltrain.analysis.runs import Group, find_runs, group_runs
from rltrain.analysis.spreadsheet import write_csv
from rltrain.analysis.tables import group_table, run_row, run_table
from rltrain.cli.arguments import folders_and_options
from rltrain.errors import InputError
from rltrain.runs.files import write_atomically
from rltrain.schema import Schema
from rltrain.system.terminal import say, show, table

# With more runs than this, the terminal lists only those that are left out.
MAX_LISTED = 30
_COLUMNS = "env settings runs left_out mean mean_low mean_high std iqm iqm_low iqm_high steps seconds metric"


class Options(Schema):
    out: str = "report"


def run(arguments: list[str]) -> int:
    folders, values = folders_and_options(arguments)
    out = Path(Options.parse(values).out).expanduser()
    if not folders:
        raise InputError("report needs a folder of runs: rltrain report FOLDER... [out=report]")
    runs = find_runs(folders)
    groups = group_runs(runs)

    if listed := [run for run in runs if run.note or len(runs) <= MAX_LISTED]:
        show(table(*run_table(listed)))
    say(", ".join(f"{count} {status}" for status, count in Counter(run.status for run in runs).items()) + "\n")
    show(table(*group_table(groups)))

    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create {out}: {error.strerror}. Choose another with out=.") from error
    write_csv(out / "runs.csv", [run_row(run) for run in runs])
    write_csv(out / "groups.csv", [group.row for group in groups], _COLUMNS.split())
    page = render_page(folders, groups, runs, _save_curves(groups, out))
    write_atomically(out / "report.html", page.encode(errors="backslashreplace"))
    say(f"\nWrote {out / 'report.html'}, with the tables as CSV and the curves as PNG and PDF beside it.")
    return 0


def _save_curves(groups: list[Group], out: Path) -> dict[str, bytes]:
    """Returns each figure as SVG, for the page."""
    figures = {}
    for name, axis in (("steps", curves.STEPS), ("time", curves.SECONDS)):
        paths = [out / f"curves_by_{name}.{suffix}" for suffix in ("png", "pdf")]
        for path in paths:  # an earlier report's curves must not pass for these
            path.unlink(missing_ok=True)
        if any(group.counted for group in groups):
            with curves.style():
                figure = curves.draw(groups, axis)
                svg = io.BytesIO()
                figure.savefig(svg, format="svg")
                figure.set_layout_engine("none")
                for path in paths:
                    figure.savefig(path)
            figures[f"Score by {name}"] = svg.getvalue()
    return figures
