"""Reduces the `info` entries of an episode to the numbers that are logged: the user's measures, and success."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np

from rltrain.errors import InputError

Reduction = Literal["last", "sum", "mean", "max", "min"]
Reductions = Mapping[str, Reduction]

SUCCESS_KEYS = ("is_success", "success")
SUCCESS_RATE = "success_rate"  # at an episode's last step
SUCCESS_ONCE = "success_once"  # at any of its steps
SUCCESS_MEASURES = (SUCCESS_RATE, SUCCESS_ONCE)

# How each reduction combines a step's value with the running total. A mean is divided by the count at the end.
_COMBINE: dict[Reduction, Callable[[float, float], float]] = {
    "last": lambda _, number: number,
    "sum": operator.add,
    "mean": operator.add,
    "max": max,
    "min": min,
}


def holder_of(info: Any, key: str) -> tuple[Mapping[str, Any], str] | None:
    """Return the mapping that holds a dotted key, and the key's name in it, or None if the info has no such entry."""
    if not isinstance(info, Mapping):
        return None
    if key in info:
        return info, key
    outer, dot, rest = key.partition(".")
    return holder_of(info.get(outer), rest) if dot else None


def info_names(info: Any, prefix: str = "") -> Iterator[str]:
    """Yield the dotted key of every entry, except Gymnasium's `_key` masks and rltrain's own entries."""
    for name, value in info.items() if isinstance(info, Mapping) else ():
        if isinstance(value, Mapping):
            yield from info_names(value, f"{prefix}{name}.")
        elif not str(name).startswith(("_", "rltrain.")):
            yield f"{prefix}{name}"


def not_a_number(key: str, value: Any) -> InputError:
    return InputError(f"info[{key!r}] should be one number for each env, but is {value!r:.80}.")


def agent_numbers(infos: Sequence[Any], key: str) -> list[float]:
    """Return each agent's value of `key`, or NaN if it has none. An entry is a scalar or has a value per agent."""
    numbers = []
    for agent, info in enumerate(infos):
        holder, name = holder_of(info, key) or ({key: None}, key)
        values = np.ravel(math.nan if holder[name] is None else holder[name])
        if values.size not in (1, len(infos)) or values.dtype.kind not in "biuf":
            raise not_a_number(key, holder[name])
        numbers.append(float(values[agent % values.size]))
    return numbers


def _mean_without_nan(numbers: Sequence[float]) -> float | None:
    present = [number for number in numbers if not math.isnan(number)]
    return sum(present) / len(present) if present else None


def _successes(infos: Sequence[Any]) -> list[float]:
    """Return each agent's success flag, or [] if there are none. It runs at every step, so common cases are first."""
    for key in SUCCESS_KEYS:
        for info in infos:
            if isinstance(info, dict) and key in info:
                if len(infos) == 1 and isinstance(info[key], bool | np.bool_):
                    return [float(info[key])]
                with suppress(InputError):  # the user did not ask for this key, so a non-number is no error
                    if not all(map(math.isnan, numbers := agent_numbers(infos, key))):
                        return numbers
                break
    return []


class InfoTally:
    """Accumulates the info entries of one episode of one env. A step that lacks a key does not count toward it."""

    def __init__(self, reductions: Reductions) -> None:
        self.reductions = reductions
        self.totals: dict[str, float] = {}
        self.counts = dict.fromkeys(reductions, 0)
        self.last_successes: list[float] = []
        self.best_successes: dict[int, float] = {}  # by agent

    def add(self, infos: Sequence[Any]) -> None:
        if not self.reductions and not self.last_successes:
            for info in infos:
                if type(info) is not dict or "success" in info or "is_success" in info:
                    break
            else:
                return  # most steps have nothing to tally
        for key, reduction in self.reductions.items():
            if (number := _mean_without_nan(agent_numbers(infos, key))) is not None:
                self.totals[key] = _COMBINE[reduction](self.totals[key], number) if self.counts[key] else number
                self.counts[key] += 1
        self.last_successes = _successes(infos)
        for agent, success in enumerate(self.last_successes):
            if success > self.best_successes.get(agent, -math.inf):
                self.best_successes[agent] = success

    def result(self) -> dict[str, float]:
        """Return the episode's measures by their log tags."""
        measures = {
            f"info/{key}": total / self.counts[key] if self.reductions[key] == "mean" else total
            for key, total in self.totals.items()
        }
        for name, numbers in zip(SUCCESS_MEASURES, (self.last_successes, list(self.best_successes.values()))):
            if (success := _mean_without_nan(numbers)) is not None:
                measures[name] = success
        return measures
