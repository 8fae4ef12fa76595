"""What an episode's `info` entries come to: the user's own measures, and whether it was a success."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from rltrain.errors import InputError

Reduction = Literal["last", "sum", "mean"]
Reductions = Mapping[str, Reduction]

# Read at an episode's last step.
SUCCESS_KEYS = ("is_success", "success")
SUCCESS_RATE = "success_rate"


def holder_of(info: Any, key: str) -> tuple[Mapping[str, Any], str] | None:
    """The mapping that has this entry, and its name there. Dots lead into nested mappings."""
    if not isinstance(info, Mapping):
        return None
    if key in info:
        return info, key
    outer, dot, rest = key.partition(".")
    return holder_of(info.get(outer), rest) if dot else None


def info_names(info: Any, prefix: str = "") -> Iterator[str]:
    """Without Gymnasium's masks."""
    for name, value in info.items() if isinstance(info, Mapping) else ():
        if isinstance(value, Mapping):
            yield from info_names(value, f"{prefix}{name}.")
        elif not str(name).startswith(("_", "rltrain.")):
            yield f"{prefix}{name}"


def not_a_number(key: str, value: Any) -> InputError:
    return InputError(f"info[{key!r}] should be one number for each env, but is {value!r:.80}.")


def agent_numbers(infos: Sequence[Any], key: str) -> list[float]:
    """NaN where it is not given. Agents that share an info may share a number, or have one each."""
    numbers = []
    for agent, info in enumerate(infos):
        holder, name = holder_of(info, key) or ({key: None}, key)
        values = np.ravel(math.nan if holder[name] is None else holder[name])
        if values.size not in (1, len(infos)) or values.dtype.kind not in "biuf":
            raise not_a_number(key, holder[name])
        numbers.append(float(values[agent % values.size]))
    return numbers


def _mean_over_agents(infos: Sequence[Any], key: str) -> float | None:
    given = [number for number in agent_numbers(infos, key) if not math.isnan(number)]
    return sum(given) / len(given) if given else None


class InfoTally:
    """For one episode of one env. Steps that lack a key do not count toward it."""

    def __init__(self, reductions: Reductions) -> None:
        self.reductions = reductions
        self.totals: dict[str, float] = {}
        self.counts = dict.fromkeys(reductions, 0)

    def add(self, infos: Sequence[Any]) -> None:
        for key, reduction in self.reductions.items():
            if (number := _mean_over_agents(infos, key)) is not None:
                self.totals[key] = number + (0 if reduction == "last" else self.totals.get(key, 0))
                self.counts[key] += 1

    def result(self, last_infos: Sequence[Any]) -> dict[str, float]:
        """By the name that each is logged under."""
        measures = {
            f"info/{key}": total / self.counts[key] if self.reductions[key] == "mean" else total
            for key, total in self.totals.items()
        }
        for key in SUCCESS_KEYS:
            try:
                success = _mean_over_agents(last_infos, key)
            except InputError:  # nobody asked for it, so it may mean something else
                continue
            if success is not None:
                return measures | {SUCCESS_RATE: success}
        return measures
