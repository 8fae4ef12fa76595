"""Calls a run's callbacks, and keeps their state."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rltrain.algorithms.base import Algorithm
from rltrain.callbacks.base import Callback, Envs
from rltrain.callbacks.building import HOOKS, overrides
from rltrain.checkpoint.attributes import Attributes
from rltrain.envs.restore.calls import Call
from rltrain.envs.restore.lasting_state import check_plain
from rltrain.envs.vector import VectorEnv
from rltrain.errors import InputError, RunError
from rltrain.learner.scheduled_values import undone_writes
from rltrain.runs.metrics import Row
from rltrain.system.tracebacks import describe_error

log = logging.getLogger("rltrain")


class _Envs:
    def __init__(self, envs: VectorEnv) -> None:
        self._envs = envs

    def call(self, name: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        for argument in (*arguments, *keywords.values()):
            check_plain(argument, f"an argument of {name}")
        return self._envs.call_all(Call(name, copy.deepcopy(arguments), copy.deepcopy(keywords)))


class _Run:
    def __init__(self, algorithm: Algorithm, envs: VectorEnv, folder: Path, total_steps: int) -> None:
        self.steps = 0
        self.total_steps = total_steps
        self.folder = folder
        self.rank = algorithm.context.ranks.rank
        self._algorithm = algorithm
        self._has_lent_algorithm = False
        self.envs: Envs = _Envs(envs)
        self._logged: dict[str, tuple[float, int]] = {}  # sums and counts
        self._wants_stop = False

    @property
    def algorithm(self) -> Algorithm:
        if not self._has_lent_algorithm:
            self._has_lent_algorithm = True
            self._algorithm.context.compiler.guard()
        return self._algorithm

    def log(self, tag: str, value: float) -> None:
        if not isinstance(tag, str) or tag in ("", "step"):
            raise InputError(f"run.log takes a name such as 'mine/level' and a number, but the name is {tag!r}.")
        try:
            number = float(value)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"run.log takes one number, but {tag} is {value!r:.60}.") from None
        total, count = self._logged.get(tag, (0.0, 0))
        self._logged[tag] = total + number, count + 1

    def stop(self) -> None:
        self._wants_stop = True


class Hooks:
    """After an error in a hook no other is called, and the runner raises `failure` once it has saved."""

    def __init__(
        self, callbacks: dict[str, Callback], algorithm: Algorithm, envs: VectorEnv, folder: Path, total_steps: int
    ) -> None:
        self.callbacks = callbacks
        self.run = _Run(algorithm, envs, folder, total_steps)
        self.listeners = {hook: [name for name, each in callbacks.items() if overrides(each, hook)] for hook in HOOKS}
        self.attributes = {
            name: Attributes(callback, algorithm.context.device, algorithm)
            for name, callback in callbacks.items()
            if not overrides(callback, "state_dict")
        }
        self.algorithm = algorithm
        self.set_by: dict[str, str] = {}  # the callback that was the last to set each of the schedules' values
        self.warned: set[str] = set()
        self.failure: RunError | None = None
        self.failed_hook: str | None = None

    @property
    def wants_stop(self) -> bool:
        return self.run._wants_stop

    def call(self, hook: str, steps: int, *arguments: Any) -> None:
        self.run.steps = steps
        for key in self.listeners[hook]:
            if self.failure is None:
                with self._guarded(self.callbacks[key], hook):
                    self._call_one(key, hook, arguments)

    def _call_one(self, key: str, hook: str, arguments: tuple[Any, ...]) -> None:
        """And say what it did that would have no effect."""
        algorithm = self.algorithm
        callback = self.callbacks[key]
        name = f"{type(callback).__name__}.{hook}"
        before = {each: value.clone() for each, (value, _) in algorithm.schedules.items()}
        own = [dict(each) if isinstance(each, dict) else each for each in arguments]
        if getattr(callback, hook)(self.run, *own) is False:
            self._warn(f"{name} returned False, which stops nothing. Call run.stop().")
        if any(isinstance(each, dict) and each.keys() - given.keys() for each, given in zip(own, arguments)):
            self._warn(f"{name} added to its copy of the row, which is not logged. Call run.log(tag, value).")
        if not self.run._has_lent_algorithm:
            return
        written = {each: value for each, value in before.items() if not value.equal(algorithm.schedules[each][0])}
        self.set_by |= dict.fromkeys(written, key)
        moving = {each: value for each, value in written.items() if algorithm.is_moving(each)}
        for warning in undone_writes(algorithm, moving, name):
            self._warn(warning)
        if frozen := [
            each for optimizer in algorithm.optimizers for each in optimizer.parameters if not each.requires_grad
        ]:
            for parameter in frozen:
                parameter.requires_grad_(True)
            raise InputError("a weight cannot be frozen once it has an optimiser. Freeze it as it is built.")

    def _warn(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            log.warning("%s", message)

    @contextmanager
    def _guarded(self, callback: Callback, method: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self.failed_hook = f"{type(callback).__name__}.{method}"
            self.failure = RunError(f"{self.failed_hook} raised{describe_error(error)}")
            self.failure.__cause__ = error

    def call_alone(self, hook: str, steps: int, *arguments: Any) -> Row:
        """Returns what it logs, apart from whatever is waiting for the next row."""
        waiting = self.run._logged
        self.run._logged = {}
        self.call(hook, steps, *arguments)
        own = self.take_log()
        self.run._logged = waiting
        return own

    def take_log(self) -> Row:
        means = {tag: total / count for tag, (total, count) in self.run._logged.items()}
        self.run._logged = {}
        return means

    def raise_failure(self) -> None:
        if self.failure:
            raise self.failure

    def save(self) -> dict[str, Any]:
        states = {name: self._save_one(name, callback) for name, callback in self.callbacks.items()}
        return {
            "states": states,
            "logged": self.run._logged,
            "failed_hook": self.failed_hook,
            "set_by": self.set_by,
            "has_lent_algorithm": self.run._has_lent_algorithm,
        }

    def _save_one(self, name: str, callback: Callback) -> dict[str, Any]:
        if name in self.attributes:
            return {"attributes": self.attributes[name].save()}
        saved = {}
        with self._guarded(callback, "state_dict"):
            state = callback.state_dict()
            check_plain(state, f"{type(callback).__name__}.state_dict()")
            saved["state_dict"] = state
        return saved

    def load(self, saved: dict[str, Any]) -> Iterator[str]:
        """Load the saved state, and yield each reason why that is not exact."""
        if saved["has_lent_algorithm"]:
            _ = self.run.algorithm
        self.run._logged = saved["logged"]
        self.set_by = saved["set_by"]
        if saved["failed_hook"]:
            yield f"{saved['failed_hook']} failed at that step"
        yield from (f"the callback {name} is gone" for name in saved["states"] if name not in self.callbacks)
        for name, callback in self.callbacks.items():
            if name not in saved["states"]:
                yield f"the callback {name} is new"
            elif reason := self._load_one(name, callback, saved["states"][name]):
                yield reason

    def forget_gone(self) -> dict[str, str]:
        """Return the entries of `set_by` whose callback this run no longer has, and remove them."""
        return {name: self.set_by.pop(name) for name, key in list(self.set_by.items()) if key not in self.callbacks}

    def _load_one(self, name: str, callback: Callback, saved: dict[str, Any]) -> str | None:
        if ("attributes" if name in self.attributes else "state_dict") not in saved:
            return f"the callback {name} starts afresh"
        if name in self.attributes:
            lost = self.attributes[name].load(saved["attributes"])
            return lost and f"{lost} is not as it was saved (it has another argument, or needs a state_dict)"
        with self._guarded(callback, "load_state_dict"):
            callback.load_state_dict(saved["state_dict"])
        self.raise_failure()
        return None
