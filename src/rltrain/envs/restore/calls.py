"""Calls that a callback makes to an env's methods, which a resume makes again."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from rltrain.envs.wrappers.layers import layers, methods
from rltrain.errors import InputError, suggest

# Of each method, from before the point that a resume replays from.
MAX_EARLIER_CALLS = 256


class Call(NamedTuple):
    name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def make_on(self, env: Any) -> Any:
        """That of the outermost layer which has such a method. It gets arguments of its own, to keep or change."""
        if not (found := methods(env, self.name)):
            known = [name for layer in layers(env) for name in dir(type(layer)) if not name.startswith("_")]
            raise InputError(f"the env has no method {self.name}. {suggest(self.name, known, advice='')}".strip())
        return found[0](*copy.deepcopy(self.arguments), **copy.deepcopy(self.keywords))


class CallLog:
    """Calls before the first reset are left out, since `on_start` makes them at every launch."""

    def __init__(self, is_kept: bool) -> None:
        self.is_kept = is_kept
        self.has_begun = False
        self.earlier: list[Call] = []
        self.recent: dict[int, list[Call]] = {}  # by how many of the replayed actions came before

    def record(self, position: int, call: Call) -> None:
        if self.is_kept and self.has_begun:
            self.recent.setdefault(position, []).append(call)

    def begin(self) -> None:
        """A resume will replay from here."""
        self.has_begun = True
        if self.recent:
            self.earlier = _latest([*self.earlier, *(call for calls in self.recent.values() for call in calls)])
            self.recent = {}

    def save(self) -> dict[str, Any]:
        return {"earlier_calls": self.earlier, "recent_calls": self.recent}

    def repeat_earlier(self, saved: dict[str, Any], make: Callable[[Call], Any]) -> None:
        """On an env that has not been reset, for what they set that outlives a reset."""
        self.earlier = [Call(*each) for each in saved.get("earlier_calls", [])]
        _attempt(self.earlier, make)

    def repeat_all(self, saved: dict[str, Any], make: Callable[[Call], Any]) -> None:
        """The same, where the episode in progress is lost."""
        recent = [call for calls in saved.get("recent_calls", {}).values() for call in calls]
        self.recent = {}
        self.repeat_earlier({"earlier_calls": [*saved.get("earlier_calls", []), *recent]}, make)


def calls_at(saved: dict[str, Any], position: int) -> list[Call]:
    return [Call(*each) for each in saved.get("recent_calls", {}).get(position, [])]


def _latest(calls: list[Call]) -> list[Call]:
    counts = Counter[str]()
    kept = []
    for call in reversed(calls):
        counts[call.name] += 1
        if counts[call.name] <= MAX_EARLIER_CALLS:
            kept.append(call)
    return kept[::-1]


def _attempt(calls: Sequence[Call], make: Callable[[Call], Any]) -> None:
    for call in calls:
        # One that reads an episode's state fails before a reset. If it mattered, the env's fingerprint will say so.
        with suppress(Exception):
            make(call)
