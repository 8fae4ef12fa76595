"""A scripted policy: a user's function from an observation to an action, or a class or object that has `act`."""

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from rltrain.envs.building.constructors import parameters
from rltrain.envs.given import PREFIX
from rltrain.errors import InputError
from rltrain.system.imports import import_object
from rltrain.system.tracebacks import describe_error

_given: ContextVar[dict[str, Any]] = ContextVar("given_policies")


@contextmanager
def accepting_objects() -> Iterator[None]:
    """Let `name_object` give names to policies from Python. The names hold until the block ends."""
    token = _given.set({})
    try:
        yield
    finally:
        _given.reset(token)


def name_object(policy: Any) -> str:
    """Return the text that stands for this policy in a config."""
    given = _given.get()
    stem = PREFIX + getattr(policy, "__name__", type(policy).__name__).strip("<>")
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return next(name for name in names if given.setdefault(name, policy) is policy)


@dataclass(frozen=True)
class Script:
    """Says where a scripted policy is. It can be sent to a worker."""

    target: str  # module:name, or a name from `name_object`
    given: Any = None  # the object that such a name stands for

    @classmethod
    def find(cls, target: str) -> "Script":
        given = _given.get({}).get(target)
        if given is None and target.startswith(PREFIX):
            raise InputError(
                f"the policy {target} was given to rltrain.train. Continue from Python, and give it again."
            )
        script = cls(target, import_object(target) if target.startswith("__main__:") else given)
        if not (hasattr(script.source, "act") or (callable(script.source) and not isinstance(script.source, type))):
            raise InputError(
                f"{target} is not a policy. Give a function of an observation, or a class or object that has `act`."
            )
        return script

    @property
    def name(self) -> str:
        return self.target.rpartition(":")[2]

    @property
    def source(self) -> Any:
        return import_object(self.target) if self.given is None else self.given


class Controller:
    """One instance of a script. A class is built for it, and an object that has `reset` is copied for it."""

    def __init__(self, script: Script) -> None:
        self.name = script.target.removeprefix(PREFIX)
        self.policy = policy = script.source
        if isinstance(policy, type):
            self.policy = self._call(policy)
        elif hasattr(policy, "reset"):
            try:
                self.policy = copy.deepcopy(policy)
            except Exception as error:
                raise InputError(
                    f"each env needs its own copy of the policy {self.name}, which cannot be copied ({error}). "
                    "Give its class, or a subclass whose constructor takes no arguments."
                ) from None
        act = getattr(self.policy, "act", self.policy)
        self.reads_info = "info" in parameters(act)[0]
        self.act = self._with_info(act)
        self.act_batch = self._with_info(self.policy.act_batch) if hasattr(self.policy, "act_batch") else None

    def _with_info(self, act: Callable[..., Any]) -> Callable[[Any, Any], Any]:
        """Return a function of an observation and its info. It passes the info on only if `act` names that argument."""
        if "info" in parameters(act)[0]:
            return lambda observation, info: self._call(act, observation, info=info)
        return lambda observation, info: self._call(act, observation)

    def reset(self, *arguments: Any) -> None:
        if hasattr(self.policy, "reset"):
            self._call(self.policy.reset, *arguments)

    def _call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except (Exception, SystemExit) as error:
            raise InputError(f"the policy {self.name} raised{describe_error(error)}") from None
