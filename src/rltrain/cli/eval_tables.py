"""The tables that `rltrain eval` prints."""

import numpy as np
from rich.table import Table

from rltrain.analysis.statistics import mean_interval, standard_deviation
from rltrain.analysis.tables import interval
from rltrain.system.terminal import score, table

Columns = dict[str, np.ndarray]


def statistics_table(columns: Columns) -> Table:
    """Describe one policy's measures."""
    header = ["", "mean", "std", "min", "max", "95% CI of the mean"]
    lines = []
    for name, column in columns.items():
        values = _known(column)
        figures = values.mean(), standard_deviation(values), values.min(), values.max()
        lines.append([name, *map(score, figures), interval(*mean_interval(values))])
    return table(header, lines, tuple(header[1:]))


def comparison_table(by_policy: dict[str, Columns], metric: str) -> Table:
    """Give each policy's mean `metric`, its paired difference from the first policy, and its other measures."""
    first = next(iter(by_policy.values()))
    others = [name for name in first if name != metric]
    header = ["policy", metric, "95% CI", "difference", "95% CI of the difference", *others]
    lines = []
    for name, columns in by_policy.items():
        difference = ["", ""] if columns is first else _estimate(columns[metric] - first[metric], is_signed=True)
        lines.append(
            [name, *_estimate(columns[metric]), *difference, *(_estimate(columns[each])[0] for each in others)]
        )
    return table(header, lines, tuple(header[1:]))


def _known(column: np.ndarray) -> np.ndarray:
    return column[~np.isnan(column)].astype(float)


def _estimate(column: np.ndarray, is_signed: bool = False) -> list[str]:
    """Return the mean and its interval."""
    if not len(values := _known(column)):
        return ["-", "-"]
    low, high = mean_interval(values)
    sign = "+" if is_signed and values.mean() > 0 else ""
    return [sign + score(values.mean(), high - low), interval(low, high)]
