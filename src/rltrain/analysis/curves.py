"""Learning curves, one panel for each env."""

import math
import textwrap
from itertools import accumulate
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from rltrain.analysis.groups import Group
from rltrain.analysis.statistics import bootstrap_interval

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
MAX_POINTS = 500
MAX_COLUMNS = 3
STEPS = 0
SECONDS = 1
_TIME_UNITS = ((7200, ("h", 3600)), (180, ("min", 60)))  # each is used for runs of more than this many seconds

STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.6,
    "axes.axisbelow": True,
    "legend.frameon": False,
    "text.parse_math": False,  # a `$` in a setting is text
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "savefig.dpi": 200,
    "svg.hashsalt": "rltrain",
}


def smoothed(values: np.ndarray, weight: float) -> np.ndarray:
    """Return the exponential moving average of `values`, with its bias corrected as in TensorBoard."""
    totals = list(accumulate(values, lambda total, value: weight * total + value))
    return np.array(totals) / np.cumsum(weight ** np.arange(len(values)))


def curve(group: Group, axis: int, smooth: float = 0.0) -> tuple[np.ndarray, np.ndarray] | None:
    """Return points on `axis`, over the span that all finished runs cover, and the scores there [runs, points]."""
    runs = [run.history for run in group.finished if len(run.history)]
    if not runs:
        return None
    start = max(run[0, axis] for run in runs)
    end = min(run[-1, axis] for run in runs)
    points = np.unique(np.concatenate([run[:, axis] for run in runs]))
    points = points[(points >= start) & (points <= end)] if start <= end else np.array([start])
    if len(points) > MAX_POINTS:
        points = points[np.linspace(0, len(points) - 1, MAX_POINTS).round().astype(int)]
    finished = np.array([np.interp(points, run[:, axis], smoothed(run[:, 2], smooth)) for run in runs])
    return points, np.array([*finished, *_failed_curves(group, points, finished, axis, smooth)])


def _failed_curves(
    group: Group, points: np.ndarray, finished: np.ndarray, axis: int, smooth: float
) -> list[np.ndarray]:
    """Return a curve for each failed run: its own scores until it failed, and then the score that it counts as.

    After failing, it never scores better than the worst `finished` run, so a failure never lifts the mean.
    """
    worst = np.min if group.goal == "max" else np.max
    curves = []
    for run in group.failed:
        scores = worst([*finished, np.full(len(points), run.counted_as)], axis=0)
        if len(history := run.history):
            before = (points <= history[-1, axis]) & (points < points[-1])
            scores[before] = np.interp(points[before], history[:, axis], smoothed(history[:, 2], smooth))
        curves.append(scores)
    return curves


def change_points(group: Group, axis: int) -> list[float]:
    """Return where on `axis` a resume changed the group's settings. Its runs all changed at the same steps."""
    runs = [run for run in group.finished if len(run.history)]
    steps = sorted({change["step"] for run in runs for change in run.summary.get("changes", [])})
    if axis == STEPS or not steps:
        return steps
    times = [np.interp(steps, [0, *run.history[:, STEPS]], [0, *run.history[:, SECONDS]]) for run in runs]
    return np.mean(times, axis=0).tolist()


def curve_rows(groups: list[Group], axis: int, smooth: float) -> list[dict[str, Any]]:
    """Return the data of every group's curve, as rows for a CSV file."""
    rows = []
    for group in groups:
        if group_curve := curve(group, axis, smooth):
            points, scores = group_curve
            identity = {"env": group.env, "settings": group.label, "metric": group.metric, "runs": len(scores)}
            failed = {"failed": len(group.failed)}
            names = "step" if axis == STEPS else "seconds", "mean", "mean_low", "mean_high"
            columns = np.array([points, scores.mean(axis=0), *bootstrap_interval(scores)])
            rows += [identity | dict(zip(names, values)) | failed for values in columns.T.tolist()]
    return rows


def draw(groups: list[Group], axis: int, smooth: float) -> Figure:
    """Draw one panel for each env and metric. Call this, and save the figure, within `style()`."""
    panels: dict[tuple[str, str], list[Group]] = {}
    for group in groups:
        if group.finished:
            panels.setdefault((group.env, group.metric), []).append(group)
    labels = list(dict.fromkeys(group.label for panel in panels.values() for group in panel[: len(COLOURS)]))
    columns = min(len(panels), MAX_COLUMNS)
    rows = math.ceil(len(panels) / columns)
    width = 5.5 if columns == 1 else 3.8
    legend_lines = max(min(len(panel), len(COLOURS)) for panel in panels.values())
    figure = Figure(figsize=(width * columns, (3.1 + 0.12 * legend_lines) * rows), layout="constrained")
    for index, ((env, _), panel) in enumerate(panels.items()):
        shown = panel[: len(COLOURS)]
        # A group keeps its colour from panel to panel, as long as there are enough colours.
        order = sorted(labels) if len(labels) <= len(COLOURS) else [group.label for group in shown]
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.set_title(env + (f" (best {len(shown)} of {len(panel)})" if len(panel) > len(shown) else ""))
        _draw_panel(axes, shown, [COLOURS[order.index(group.label)] for group in shown], axis, smooth, int(width * 14))
    return figure


def _draw_panel(axes: Any, groups: list[Group], colours: list[str], axis: int, smooth: float, characters: int) -> None:
    curves = [(group, colour, data) for group, colour in zip(groups, colours) if (data := curve(group, axis, smooth))]
    longest = max((points[-1] for _, _, (points, _) in curves), default=0)
    unit, unit_seconds = next((unit for start, unit in _TIME_UNITS if longest > start), ("s", 1))
    lines = []
    names = []
    for group, colour, (points, scores) in curves:
        x = points if axis == STEPS else points / unit_seconds
        lines += axes.plot(x, scores.mean(axis=0), color=colour, linewidth=1.6, marker="o" if len(x) == 1 else "")
        axes.fill_between(x, *bootstrap_interval(scores), color=colour, alpha=0.18, linewidth=0)
        for point in change_points(group, axis):
            axes.axvline(point if axis == STEPS else point / unit_seconds, color=colour, linestyle=":", linewidth=1.2)
        failed = f", {len(group.failed)} failed" if group.failed else ""
        names.append(textwrap.fill(f"{group.label} (n={len(scores)}{failed})", characters, max_lines=3))
    axes.set(xlabel="Environment steps" if axis == STEPS else f"Wall time ({unit})")
    metric = groups[0].metric.replace("eval ", "Evaluation ", 1).replace("training ", "Training ", 1)
    axes.set_ylabel(f"{metric} (smoothed, {smooth:g})" if smooth else metric)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    if axis == STEPS:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if lines:
        legend_columns = max(1, min(3, characters // (max(map(len, names)) + 8)))
        axes.legend(lines, names, loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=legend_columns, fontsize=8)


def style() -> Any:
    return matplotlib.rc_context(STYLE)
