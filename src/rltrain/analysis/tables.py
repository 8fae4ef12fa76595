"""A report's tables as text, for the terminal and the page alike."""

import math
from typing import Any, NamedTuple

from rltrain.analysis.runs import Group, Run
from rltrain.system.terminal import duration, score


class Table(NamedTuple):
    header: list[str]
    rows: list[list[Any]]
    numeric: tuple[str, ...]


def interval(low: float, high: float) -> str:
    return "-" if math.isnan(low) else f"[{score(low)}, {score(high)}]"


def group_table(groups: list[Group]) -> Table:
    header = ["env", "settings", "score", "runs", "mean", "95% CI", "IQM", "IQM 95% CI", "steps", "time"]
    rows = []
    for row in (group.row for group in groups):
        runs = f"{row['runs']}/{row['runs'] + row['left_out']}" if row["left_out"] else row["runs"]
        results = ["-"] * 6
        if row["runs"]:
            estimates = [
                (score(row[name]), interval(row[f"{name}_low"], row[f"{name}_high"])) for name in ("mean", "iqm")
            ]
            results = [*estimates[0], *estimates[1], f"{row['steps']:,.0f}", duration(row["seconds"])]
        rows.append([row["env"], row["settings"], row["metric"], runs, *results])
    return Table(header, rows, tuple(header[3:]))


def run_row(run: Run) -> dict[str, Any]:
    results = {key: run.summary.get(key) for key in ("steps", "seconds", "eval_return")}
    identity = {"env": run.settings.get("env.name"), "settings": run.group, "seed": run.settings.get("seed")}
    scored = {"metric": run.metric if run.settings else None, "score": run.score}
    return {"run": str(run.path), "status": run.status, **identity, **results, "left_out_because": run.note, **scored}


def run_table(runs: list[Run]) -> Table:
    rows = []
    for row in map(run_row, runs):
        steps = f"{row['steps']:,}" if isinstance(row["steps"], int) else "-"
        result = score(row["score"]) if isinstance(row["score"], int | float) else "-"
        rows.append([row["run"], row["status"], steps, result, row["left_out_because"]])
    return Table(["run", "status", "steps", "score", "left out because"], rows, ("steps", "score"))
