"""Judges measured costs against a run's `constraints`. Checkpoints, sweeps, reports and `eval` all judge here."""

import math
from collections.abc import Iterable, Mapping

from rltrain.system.terminal import score

Costs = Mapping[str, float]  # by the key of the env's info, the mean over episodes of its sum


def costs_in(row: Mapping[str, float], limits: Costs, tag: str = "eval/info/{}") -> dict[str, float]:
    """Return the costs that a logged row holds, under this pattern of tags."""
    return {name: row[tag.format(name)] for name in limits if tag.format(name) in row}


def highest(mappings: Iterable[Costs]) -> dict[str, float]:
    """Return each name's highest value. In a comparison, the highest limit holds for the policies that have none."""
    return dict(sorted(pair for mapping in mappings for pair in mapping.items()))


def broken_limits(costs: Costs, limits: Costs) -> list[str]:
    """Return the names of the limits that are not kept. A cost that has not been measured keeps no limit."""
    return [name for name, limit in limits.items() if not _is_within(costs.get(name, math.nan), limit)]


def _is_within(cost: float, limit: float) -> bool:
    return cost <= limit or math.isclose(cost, limit, rel_tol=1e-6)  # a sum of float32 values has rounding errors


def violation(costs: Costs, limits: Costs) -> float:
    """Return 0 if every limit is kept, and otherwise the sum of the excesses, each as a share of its limit."""
    shares = [
        (costs.get(name, math.inf) - limits[name]) / (abs(limits[name]) or 1) for name in broken_limits(costs, limits)
    ]
    return math.inf if any(map(math.isnan, shares)) else sum(shares, 0.0)


def describe_costs(costs: Costs, limits: Costs) -> str:
    """Return text such as "wear 71.2 > 60, heat 3.10 ≤ 5"."""
    return ", ".join(
        f"{name} {_beside_limit(costs[name], limit)}" if name in costs else f"{name} not measured"
        for name, limit in limits.items()
    )


def _beside_limit(cost: float, limit: float) -> str:
    text = score(cost, abs(cost - limit))
    if _is_within(cost, limit):
        return f"{text} ≤ {limit:g}"
    return f"{cost:.7g} > {limit:g}" if text == score(limit) else f"{text} > {limit:g}"
