"""A report's tables, as text for the terminal and the page, and as CSV files that are safe to open."""

import csv
import io
import math
from typing import Any, NamedTuple

from rltrain.analysis.groups import Group, unnamed_differences
from rltrain.analysis.runs import StoredRun
from rltrain.system.terminal import duration, score

HOW_FAILURES_COUNT = (
    "A failed seed counts as the worst score on its env, and a group ranks below those that fail less often."
)


class Table(NamedTuple):
    header: list[str]
    rows: list[list[Any]]
    numeric: tuple[str, ...]


def interval(low: float, high: float) -> str:
    return "-" if math.isnan(low) else f"[{score(low, high - low)}, {score(high, high - low)}]"


def group_table(groups: list[Group]) -> Table:
    header = ["env", "settings", "score", "runs", "failed", "mean", "95% CI", "IQM", "IQM 95% CI", "steps", "time"]
    rows = []
    for row in (group.row for group in groups):
        runs = f"{row['runs']}/{row['runs'] + row['left_out']}" if row["left_out"] else row["runs"]
        results = ["-"] * 6
        if "mean" in row:
            estimates = [
                (score(row[name]), interval(row[f"{name}_low"], row[f"{name}_high"])) for name in ("mean", "iqm")
            ]
            results = [*estimates[0], *estimates[1], f"{row['steps']:,.0f}", duration(row["seconds"])]
        rows.append([row["env"], row["settings"], row["metric"], runs, row["failed"], *results])
    return Table(header, rows, tuple(header[3:]))


def difference_table(groups: list[Group]) -> Table:
    """List the differences that the groups' names leave out, such as values that come from their presets."""
    rows = [[group.env, group.label, " ".join(unnamed_differences(group, groups))] for group in groups]
    return Table(["env", "settings", "also differs in"], [row for row in rows if row[-1]], ())


def run_row(run: StoredRun) -> dict[str, Any]:
    results = {key: run.summary.get(key) for key in ("steps", "seconds", "eval_return")}
    identity = {"env": run.settings.get("env.name"), "settings": run.group, "seed": run.settings.get("seed")}
    scored = {"metric": run.metric if run.settings else None, "score": run.score}
    left_out = {"left_out_because": "" if run.has_failed else run.note}
    counted = {"failed_because": run.note if run.has_failed else "", "counted_as": run.counted_as}
    return {"run": str(run.path), "status": run.status, **identity, **results, **left_out, **scored, **counted}


def run_table(runs: list[StoredRun]) -> Table:
    rows = []
    for row in map(run_row, runs):
        steps = f"{row['steps']:,}" if isinstance(row["steps"], int) else "-"
        result = score(row["score"]) if isinstance(row["score"], int | float) else "-"
        note = f"left out: {row['left_out_because']}" if row["left_out_because"] else ""
        if failure := row["failed_because"]:
            note = failure if row["counted_as"] is None else f"counts as {score(row['counted_as'])}: {failure}"
        rows.append([row["run"], row["status"], steps, result, note])
    return Table(["run", "status", "steps", "score", "note"], rows, ("steps", "score"))


def _cell(value: Any) -> Any:
    if isinstance(value, float) and math.isnan(value):
        return ""
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def as_csv(rows: list[dict[str, Any]], header: list[str] | None = None) -> bytes:
    header = header or list(rows[0])
    text = io.StringIO()
    csv.writer(text).writerows([map(_cell, header), *([_cell(row.get(key)) for key in header] for row in rows)])
    return text.getvalue().encode(errors="backslashreplace")
