"""Works out the learning curves of groups."""

from itertools import accumulate
from typing import Any

import numpy as np

from rltrain.analysis.groups import Group
from rltrain.analysis.statistics import mean_interval

MAX_POINTS = 500
# With fewer seeds the interval is many times as wide as their spread, so a figure shows the seeds themselves.
SEEDS_FOR_A_BAND = 5
STEPS = 0
SECONDS = 1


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
    steps = sorted({change["step"] for run in runs for change in run.changes})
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
            remarks = {"failed": len(group.failed), "offline": group.is_offline}
            names = "step" if axis == STEPS else "seconds", "mean", "mean_low", "mean_high"
            columns = np.array([points, scores.mean(axis=0), *mean_interval(scores)])
            rows += [identity | dict(zip(names, values)) | remarks for values in columns.T.tolist()]
    return rows
