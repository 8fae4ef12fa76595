"""A report's tables, as text for the terminal and the page, and as CSV files that are safe to open."""

import csv
import io
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from rltrain.analysis.comparison import Baseline, Difference, Entry, in_table_order
from rltrain.analysis.groups import Group, unnamed_differences
from rltrain.analysis.runs import StoredRun
from rltrain.runs.limits import broken_limits, describe_costs, highest
from rltrain.system.terminal import duration, score

HOW_FAILURES_COUNT = (
    "A failed seed counts as the worst score on its env, and a group ranks below those that fail less often."
)
HOW_LIMITS_COUNT = "A group ranks below all that keep the limits if any of its seeds is not known to keep them."


class Table(NamedTuple):
    header: list[str]
    rows: list[list[Any]]
    numeric: tuple[str, ...]


def interval(low: float, high: float) -> str:
    return "-" if math.isnan(low) else f"[{score(low, high - low)}, {score(high, high - low)}]"


def metric_title(metric: str) -> str:
    """Return a heading such as "Evaluation cost" for eval/info/cost."""
    if not (match := re.fullmatch(r"(eval|training|episode)[ /](?:info/)?(.*)", metric)):
        return metric
    return f"{'Evaluation' if match[1] == 'eval' else 'Training'} {match[2].replace('_', ' ')}"


def group_table(groups: list[Group], baselines: Sequence[Baseline] = ()) -> Table:
    header = ["env", "settings", "score", "runs", "failed", "mean", "95% CI", "IQM", "IQM 95% CI", "steps", "time"]
    has_limits = any(run.limits for group in groups for run in group.finished)
    rows = []
    for entry in in_table_order(groups, baselines):
        row = entry.row
        cells = [seed_count(entry), row.get("failed", "-"), *_estimate(row, "mean"), *_estimate(row, "iqm")]
        time = duration(row["seconds"]) if "seconds" in row else "-"
        limits = [_limits_text(entry)] if has_limits else []
        rows.append([entry.env, entry.label, entry.metric, *cells, step_count(entry), time, *limits])
    return Table([*header, "limits"] if has_limits else header, rows, tuple(header[3:]))


def _limits_text(entry: Entry) -> str:
    """Give the highest cost of any seed beside each limit, and the number of seeds that do not keep the limits."""
    if isinstance(entry, Baseline):
        return describe_costs(entry.costs, entry.limits)
    if not entry.finished:
        return ""
    costs = highest(run.costs for run in entry.finished)
    seeds = f" ({len(entry.over_limit)} of {len(entry.finished)} seeds)" if entry.over_limit else ""
    return describe_costs(costs, entry.finished[0].limits) + seeds


def notes_on_ranking(groups: list[Group]) -> list[str]:
    notes = {HOW_FAILURES_COUNT: "failed", HOW_LIMITS_COUNT: "over_limit"}
    return [note for note, column in notes.items() if any(group.row[column] for group in groups)]


def _estimate(row: dict[str, Any], name: str) -> list[str]:
    if name not in row:
        return ["-", "-"]
    low, high = row[f"{name}_low"], row[f"{name}_high"]
    return [score(row[name], high - low), interval(low, high)]


def seed_count(entry: Entry) -> str:
    if isinstance(entry, Baseline):
        return "-"
    runs, left_out = entry.row["runs"], entry.row["left_out"]
    return f"{runs}/{runs + left_out}" if left_out else str(runs)


def step_count(entry: Entry) -> str:
    if isinstance(entry, Baseline) or not entry.finished:
        return "-"
    return f"{entry.row['steps']:,.0f}" + " offline" * entry.is_offline


def difference_table(differences: list[Difference]) -> Table:
    rows = [
        [row["env"], row["settings"], row["versus"], row["metric"], *_estimate(row, "difference")]
        for row in (difference.row for difference in differences)
    ]
    return Table(["env", "settings", "minus", "score", "difference", "95% CI"], rows, ("difference", "95% CI"))


def unnamed_settings_table(groups: list[Group]) -> Table:
    """List the differences that the groups' names leave out, such as values that come from their presets."""
    rows = [[group.env, group.label, " ".join(texts)] for group, texts in zip(groups, unnamed_differences(groups))]
    once_for_all_metrics = dict.fromkeys(tuple(row) for row in rows if row[-1])
    return Table(["env", "settings", "also differs in"], [*map(list, once_for_all_metrics)], ())


def run_row(run: StoredRun) -> dict[str, Any]:
    results = {"steps": run.steps} | {key: run.summary.get(key) for key in ("seconds", "eval_return")}
    identity = {"env": run.settings.get("env.name"), "settings": run.group, "seed": run.settings.get("seed")}
    scored = {"metric": run.metric if run.settings else None, "score": run.score}
    left_out = {"left_out_because": "" if run.has_failed else run.note}
    counted = {"failed_because": run.note if run.has_failed else "", "counted_as": run.counted_as}
    counted["broken_limits"] = " ".join(broken_limits(run.costs, run.limits))
    return {"run": str(run.path), "status": run.status, **identity, **results, **left_out, **scored, **counted}


def run_table(runs: list[StoredRun]) -> Table:
    rows = []
    for run, row in zip(runs, map(run_row, runs)):
        steps = f"{row['steps']:,}" if isinstance(row["steps"], int) else "-"
        result = score(row["score"]) if isinstance(row["score"], int | float) else "-"
        note = f"left out: {row['left_out_because']}" if row["left_out_because"] else ""
        note = note or describe_costs(run.costs, run.limits)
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
