"""Builds and checks a run's callbacks, calls them, and saves and loads their state."""

import difflib
import inspect
import itertools
import logging
import types
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rltrain.callbacks.base import Callback
from rltrain.callbacks.run import Run
from rltrain.envs.restore.lasting_state import check_plain
from rltrain.errors import InputError, RunError
from rltrain.learner.scheduled_values import undone_writes
from rltrain.runs.metrics import Row
from rltrain.state.attributes import Attributes
from rltrain.state.checksums import names_in
from rltrain.system.imports import import_object
from rltrain.system.tracebacks import describe_error
from rltrain.trust.secrets import revealed

log = logging.getLogger("rltrain")
HOOKS = tuple(name for name in vars(Callback) if name.startswith("on_"))


def build_callbacks(configured: dict[str, Any], from_python: Iterable[Callback]) -> dict[str, Callback]:
    """Return the callbacks by name. One that comes from Python is named after its class."""
    callbacks = {name: _construct(name, options) for name, options in configured.items()}
    for callback in from_python:
        class_name = type(callback).__name__
        names = itertools.chain([class_name], (f"{class_name}_{number}" for number in itertools.count(2)))
        callbacks[next(name for name in names if name not in callbacks)] = callback
    for callback in callbacks.values():
        _check(callback)
    return callbacks


def _construct(name: str, options: dict[str, Any]) -> Any:
    constructor = import_object(options["_target_"])
    arguments = revealed({key: value for key, value in options.items() if key != "_target_"}, f"callbacks.{name}")
    try:
        return constructor(**arguments)
    except Exception as error:
        raise InputError(f"building callbacks.{name} raised{describe_error(error)}") from error


def overrides(callback: Callback, name: str) -> bool:
    return getattr(getattr(callback, name), "__func__", None) is not getattr(Callback, name)


def _check(callback: Any) -> None:
    if isinstance(callback, type):
        raise InputError(f"a callback is an object, and {callback.__name__} is its class. Write {callback.__name__}().")
    name = type(callback).__name__
    if not isinstance(callback, Callback):
        raise InputError(f"a {name} is no callback. Use a subclass of rltrain.Callback.")
    for method in dir(callback):
        if method.lstrip("_").startswith("on_") and method not in HOOKS and not mentions([callback], method):
            nearest = difflib.get_close_matches(method, HOOKS, n=1, cutoff=0.75)
            hint = f"Did you mean {nearest[0]}?" if nearest else f"The hooks are {', '.join(HOOKS)}."
            raise InputError(f"{name}.{method} would never be called. {hint}")
    for hook in HOOKS:
        parameters = list(inspect.signature(getattr(Callback, hook)).parameters)
        try:
            inspect.signature(getattr(callback, hook)).bind(*parameters[1:])
        except TypeError:
            raise InputError(f"{name}.{hook} should be written as {hook}({', '.join(parameters)}).") from None
    if overrides(callback, "state_dict") != overrides(callback, "load_state_dict"):
        raise InputError(f"{name} needs both state_dict and load_state_dict, or neither.")


def mentions(objects: Iterable[object], name: str) -> bool:
    """Return whether the objects' methods, or the functions that these call in their own module, use this name."""
    classes = {base for instance in objects for base in type(instance).__mro__} - {Callback}
    members = [inspect.unwrap(getattr(member, "__func__", member)) for cls in classes for member in vars(cls).values()]
    pending = {member for member in members if isinstance(member, types.FunctionType)}
    visited = set()
    while pending:
        visited.add(function := pending.pop())
        if name in (names := set(names_in(function.__code__))):
            return True
        called = [value for value in map(function.__globals__.get, names) if isinstance(value, types.FunctionType)]
        pending |= {other for other in called if other.__module__ == function.__module__} - visited
    return False


class Hooks:
    """After a hook has raised an error no other is called, and the runner raises `failure` once it has saved.

    The `observers` are called after the `callbacks`. They are no part of the run, so no checkpoint records them.
    """

    def __init__(self, callbacks: dict[str, Callback], observers: Sequence[Callback], run: Run) -> None:
        self.callbacks = callbacks
        self.run = run
        self.algorithm = algorithm = run._algorithm
        named = [*callbacks.items(), *(("", observer) for observer in observers)]
        self.listeners = {hook: [pair for pair in named if overrides(pair[1], hook)] for hook in HOOKS}
        self.attributes = {
            name: Attributes(callback, algorithm.context.device, algorithm)
            for name, callback in callbacks.items()
            if not overrides(callback, "state_dict")
        }
        self.set_by: dict[str, str] = {}  # for each scheduled value, the callback that set it last
        self.warned: set[str] = set()
        self.failure: BaseException | None = None
        self.failed_hook: str | None = None

    @property
    def wants_stop(self) -> bool:
        return self.run._wants_stop

    def call(self, hook: str, steps: int, *arguments: Any) -> None:
        self.run.steps = steps
        for name, callback in self.listeners[hook]:
            if self.failure is None:
                with self._catching_errors(name, callback, hook):
                    self._call_one(name, callback, hook, arguments)

    def _call_one(self, name: str, callback: Callback, hook: str, arguments: tuple[Any, ...]) -> None:
        """Call the hook, and warn of anything that it did to no effect. It gets its own copy of a row."""
        algorithm = self.algorithm
        method = f"{type(callback).__name__}.{hook}"
        scheduled = {key: value.clone() for key, (value, _) in algorithm.schedules.items()}
        row = arguments[0] | self._logged_means() if hook in ("on_evaluation", "on_log") else {}
        tags = set(row)
        if getattr(callback, hook)(self.run, *([row] if row else arguments)) is False:
            self._warn(f"{method} returned False, which stops nothing. Call run.stop().")
        if row.keys() - tags:
            self._warn(f"{method} added to its copy of the row, which is not logged. Call run.log(tag, value).")
        if not self.run._algorithm_was_read:
            return
        changed = {key: value for key, value in scheduled.items() if not value.equal(algorithm.schedules[key][0])}
        self.set_by |= dict.fromkeys(changed, name)
        moving = {key: value for key, value in changed.items() if algorithm.is_moving(key)}
        for warning in undone_writes(algorithm, moving, method):
            self._warn(warning)
        trained = (parameter for optimizer in algorithm.optimizers for parameter in optimizer.parameters)
        if frozen := [parameter for parameter in trained if not parameter.requires_grad]:
            for parameter in frozen:
                parameter.requires_grad_(True)
            raise InputError("a weight cannot be frozen once it has an optimiser. Freeze it as it is built.")

    def _warn(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            log.warning("%s", message)

    @contextmanager
    def _catching_errors(self, name: str, callback: Callback, method: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self.failure = error
            if name in self.callbacks:  # an observer's error reaches the caller as it is
                self.failed_hook = f"{type(callback).__name__}.{method}"
                self.failure = RunError(f"{self.failed_hook} raised{describe_error(error)}")
                self.failure.__cause__ = error

    def call_for_own_row(self, hook: str, steps: int, *arguments: Any) -> Row:
        """Call a hook and return what it logs. The values that are waiting for the next row stay waiting."""
        waiting = self.run._logged
        self.run._logged = {}
        self.call(hook, steps, *arguments)
        row = self._logged_means()
        self.run._logged = waiting
        return row

    def _logged_means(self) -> Row:
        return {tag: total / count for tag, (total, count) in self.run._logged.items()}

    def take_log(self) -> Row:
        means = self._logged_means()
        self.run._logged = {}
        return means

    def raise_failure(self) -> None:
        if self.failure:
            raise self.failure

    def save(self) -> dict[str, Any]:
        return {
            "states": {name: self._save_one(name, callback) for name, callback in self.callbacks.items()},
            "logged": self.run._logged,
            "failed_hook": self.failed_hook,
            "set_by": self.set_by,
            "has_lent_algorithm": self.run._algorithm_was_read,
        }

    def _save_one(self, name: str, callback: Callback) -> dict[str, Any]:
        if name in self.attributes:
            return {"attributes": self.attributes[name].save()}
        with self._catching_errors(name, callback, "state_dict"):
            state = callback.state_dict()
            check_plain(state, f"{type(callback).__name__}.state_dict()")
            return {"state_dict": state}
        return {}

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
            state = saved["states"].get(name)
            if state is None:
                yield f"the callback {name} is new"
            elif ("attributes" if name in self.attributes else "state_dict") not in state:
                yield f"the callback {name} starts afresh"
            elif name not in self.attributes:
                with self._catching_errors(name, callback, "load_state_dict"):
                    callback.load_state_dict(state["state_dict"])
                self.raise_failure()
            elif lost := self.attributes[name].load(state["attributes"]):
                yield f"{lost} is not as it was saved (it has another argument, or needs a state_dict)"

    def forget_removed_callbacks(self) -> dict[str, str]:
        """Remove the entries of `set_by` whose callback this run no longer has, and return them."""
        return {key: self.set_by.pop(key) for key, name in list(self.set_by.items()) if name not in self.callbacks}
