"""Draws learning curves or final scores, with one panel for each env and metric."""

import io
import math
import textwrap
from collections.abc import Callable, Mapping
from functools import partial
from itertools import cycle, product
from typing import Any

import matplotlib
from matplotlib.colors import is_color_like
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from rltrain.analysis.comparison import Baseline, Comparison
from rltrain.analysis.curves import SECONDS, SEEDS_FOR_A_BAND, STEPS, change_points, curve
from rltrain.analysis.groups import Group, match_words
from rltrain.analysis.statistics import mean_interval
from rltrain.analysis.tables import metric_title
from rltrain.errors import InputError
from rltrain.system.terminal import plain

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
MAX_COLUMNS = 3
_GROUP_DASHES: Any = ("-", "-.", (0, (6, 1)))
_BASELINE_DASHES = [(0, dashes) for dashes in ((5, 3), (1, 2), (6, 2, 1, 2), (2, 2), (10, 3), (6, 2, 1, 2, 1, 2))]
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

Panels = dict[tuple[str, str, bool], list[Group]]
Pens = dict[str, dict[str, Any]]  # the colour and dashes of each group and baseline, by its label


def choose_pens(comparison: Comparison, colours: Mapping[str, str]) -> Pens:
    """Give each name a pen of its own, by its place in the alphabet, so that no metric or ranking changes it.

    `colours` holds the user's choices, each for the names that have a given word.
    """
    labels = sorted({group.label for group in comparison.groups})
    if len(labels) > len(COLOURS):
        panels = [panel for axis in (STEPS, SECONDS) for panel in _panels(comparison.groups, axis).values()]
        labels = sorted({group.label for panel in panels for group in panel[: len(COLOURS)]})
    pens: Pens = {}
    for label, (dashes, colour) in zip(labels, cycle(product(_GROUP_DASHES, COLOURS))):
        pens[label] = {"color": colour, "linestyle": dashes}
    for label, dashes in zip(sorted({baseline.label for baseline in comparison.baselines}), cycle(_BASELINE_DASHES)):
        pens[label] = {"color": "#444444", "linestyle": dashes}
    for label, word in match_words(list(pens), colours, "colors").items():
        if not is_color_like(colours[word]):
            raise InputError(f"colors has {colours[word]}, which is no colour. Give one such as red or '#0072B2'.")
        pens[label]["color"] = colours[word]
    return pens


def render(draw_figure: Callable[[], Figure]) -> dict[str, bytes]:
    """Return the figure as "svg", "png" and "pdf"."""
    files = {}
    with matplotlib.rc_context(STYLE):
        figure = draw_figure()
        for kind in ("svg", "png", "pdf"):
            figure.savefig(file := io.BytesIO(), format=kind)
            figure.set_layout_engine("none")  # the first layout serves for all
            files[kind] = file.getvalue()
    return files


def _panels(groups: list[Group], axis: int) -> Panels:
    """Return the groups by env, metric and whether the axis counts gradient steps."""
    panels: Panels = {}
    for group in groups:
        if group.finished:
            panels.setdefault((group.env, group.metric, axis == STEPS and group.is_offline), []).append(group)
    return panels


def draw(comparison: Comparison, axis: int, smooth: float = 0.0, pens: Pens | None = None) -> Figure:
    """Draw the learning curves."""
    pens = pens or choose_pens(comparison, {})
    groups = [group for group in comparison.groups if any(len(run.history) for run in group.finished)]
    draw_groups = partial(_draw_curves, pens=pens, axis=axis, smooth=smooth)
    return _draw_panels(_panels(groups, axis), comparison, pens, draw_groups)


def draw_final_scores(comparison: Comparison, pens: Pens) -> Figure:
    return _draw_panels(_panels(comparison.groups, SECONDS), comparison, pens, partial(_draw_scores, pens=pens))


def _draw_panels(panels: Panels, comparison: Comparison, pens: Pens, draw_groups: Callable[..., Any]) -> Figure:
    columns = 2 if len(panels) == 4 else min(len(panels), MAX_COLUMNS)
    rows = math.ceil(len(panels) / columns)
    width = 5.5 if columns == 1 else 3.8
    figure = Figure(layout="constrained")
    legend_lines = 0
    for index, ((env, metric, _), groups) in enumerate(panels.items()):
        shown = groups[: len(COLOURS)]
        axes = figure.add_subplot(rows, columns, index + 1)
        title = textwrap.fill(plain(env), int(width * 10), max_lines=2)
        axes.set_title(title + (f" (best {len(shown)} of {len(groups)})" if len(groups) > len(shown) else ""))
        baselines = [baseline for baseline in comparison.baselines if (baseline.env, baseline.metric) == (env, metric)]
        entries = draw_groups(axes, shown) + _draw_baselines(axes, baselines, pens)
        legend_lines = max(legend_lines, _add_legend(axes, entries, int(width * 13)))
    figure.set_size_inches(width * columns, (3.0 + 0.17 * legend_lines) * rows)
    return figure


def _draw_curves(axes: Any, groups: list[Group], pens: Pens, axis: int, smooth: float) -> list[tuple[Any, str]]:
    """Draw the curves and label the axes. Return each group's line and name."""
    curves = [(group, data) for group in groups if (data := curve(group, axis, smooth))]
    if axis == STEPS:
        unit = 1
        axes.set_xlabel("Gradient steps" if groups[0].is_offline else "Environment steps")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    else:
        longest = max(points[-1] for _, (points, _) in curves)
        unit_name, unit = next((unit for start, unit in _TIME_UNITS if longest > start), ("s", 1))
        axes.set_xlabel(f"Wall time ({unit_name})")
    entries = []
    for group, (points, scores) in curves:
        x, pen = points / unit, pens[group.label]
        marker = "o" if len(x) == 1 else ""
        (line,) = axes.plot(x, scores.mean(axis=0), **pen, linewidth=1.8, marker=marker, zorder=3)
        if len(scores) >= SEEDS_FOR_A_BAND:
            axes.fill_between(x, *mean_interval(scores), color=pen["color"], alpha=0.18, linewidth=0)
        elif len(scores) > 1:
            axes.plot(x, scores.T, color=pen["color"], alpha=0.4, linewidth=0.7, marker=marker, markersize=3)
        for point in change_points(group, axis):
            axes.axvline(point / unit, color=pen["color"], linestyle=":", linewidth=1.2)
        entries.append((line, _legend_name(group, len(scores))))
    metric = plain(metric_title(groups[0].metric))
    axes.set_ylabel(f"{metric} (smoothed, {smooth:g})" if smooth else metric)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    return entries


def _draw_scores(axes: Any, groups: list[Group], pens: Pens) -> list[tuple[Any, str]]:
    """Draw each seed's score, and beside them the group's mean and its interval. Return each mean's mark and name."""
    entries = []
    for x, group in enumerate(groups):
        scores, colour = group.scores, pens[group.label]["color"]
        axes.plot([x - 0.12] * len(scores), scores, "o", color=colour, alpha=0.45, markersize=4, markeredgewidth=0)
        axes.plot([x, x], mean_interval(scores), color=colour, linewidth=1.4)
        (mark,) = axes.plot([x], [scores.mean()], "s", color=colour)
        entries.append((mark, _legend_name(group, len(scores))))
    axes.set(xticks=[], xlim=(-0.7, len(groups) - 0.4), ylabel=plain(metric_title(groups[0].metric)))
    return entries


def _legend_name(group: Group, seeds: int) -> str:
    failed = f", {len(group.failed)} failed" if group.failed else ""
    return f"{group.label} (n={seeds}{failed})"


def _draw_baselines(axes: Any, baselines: list[Baseline], pens: Pens) -> list[tuple[Any, str]]:
    shown = baselines[: len(_BASELINE_DASHES)]
    lines = [axes.axhline(baseline.scores.mean(), **pens[baseline.label], linewidth=1) for baseline in shown]
    axes.autoscale(axis="y")  # or a line at the edge would lie on the frame
    return [(line, baseline.label) for line, baseline in zip(lines, shown)]


def _add_legend(axes: Any, entries: list[tuple[Any, str]], characters: int) -> int:
    """Put the legend below the panel, and return its number of lines."""
    names = [textwrap.fill(plain(name), characters, max_lines=3) for _, name in entries]
    columns = max(1, min(3, characters // (max(map(len, names)) + 6)))
    lines = [line for line, _ in entries]
    axes.legend(
        lines,
        names,
        loc="upper center",
        bbox_to_anchor=(0.5, -0.18 if axes.get_xlabel() else -0.03),
        ncols=columns,
        fontsize=8,
    )
    return math.ceil(sum(name.count("\n") + 1 for name in names) / columns)
