"""Records the scheduled values that training really used, and warns of writes that a schedule will undo."""

import logging

import torch

from rltrain.algorithms.base import Algorithm
from rltrain.maths.trees import Tensors

log = logging.getLogger("rltrain")


def moving_values(algorithm: Algorithm) -> Tensors:
    """Return a copy of each tensor that its schedule sets before every rollout."""
    return {name: value.clone() for name, (value, _) in algorithm.schedules.items() if algorithm.is_moving(name)}


def undone_writes(algorithm: Algorithm, before: Tensors, writer: str) -> list[str]:
    """Return a warning for each of the `moving_values` that has changed since `before`."""
    return [
        f"{writer} changed {name}, which its schedule sets back. Use algo.{name}_schedule=constant."
        for name, value in before.items()
        if not torch.equal(value, algorithm.schedules[name][0])
    ]


class ScheduledValues:
    """Keeps copies of the scheduled values for the log, since user code may change one after its last use."""

    def __init__(self, algorithm: Algorithm, has_callbacks: bool) -> None:
        self.algorithm = algorithm
        self.is_user_class = ":" in algorithm.settings.kind
        self.used: Tensors = {name: value for name, (value, _) in algorithm.schedules.items()}
        self.keeps_copies = has_callbacks or self.is_user_class
        self.before_update: Tensors = {}
        self.warned: set[str] = set()
        if self.is_user_class:
            for step in algorithm.gradient_steps:
                step.before_call = self._copy
            moving = moving_values(algorithm)
            starts = {name: value.fill_(getattr(algorithm.settings, name)) for name, value in moving.items()}
            self._warn_of_writes(starts, "__init__")

    def _copy(self) -> None:
        self.used = {name: value.clone() for name, (value, _) in self.algorithm.schedules.items()}

    def begin_update(self) -> None:
        if self.keeps_copies:
            self._copy()
        if self.is_user_class:
            self.before_update = moving_values(self.algorithm)

    def end_update(self) -> None:
        if self.keeps_copies and self.algorithm.settings.lr_schedule == "adaptive":
            # An adaptive rate moves within an update, and is logged where the update left it.
            self.used |= {name: value.clone() for name, (value, _) in self.algorithm.schedules.items() if "lr" in name}
        if self.before_update:
            self._warn_of_writes(self.before_update, "update")

    def _warn_of_writes(self, before: Tensors, method: str) -> None:
        for warning in undone_writes(self.algorithm, before, f"{type(self.algorithm).__name__}.{method}"):
            if warning not in self.warned:
                self.warned.add(warning)
                log.warning("%s", warning)

    def report(self) -> Tensors:
        return {f"train/{name}": value for name, value in self.used.items()}
