"""Records the calls that callbacks make to an env's methods, so that a resume can repeat them."""

import copy
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from rltrain.envs.wrappers.layers import layers, methods
from rltrain.errors import InputError, suggest

# How many calls to each method are kept from before the reset that a resume replays from.
MAX_EARLIER_CALLS = 256


class Call(NamedTuple):
    name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def make_on(self, env: Any) -> Any:
        """Call the method of the outermost layer that has it, with a copy of the arguments."""
        if not (candidates := methods(env, self.name)):
            known = [name for layer in layers(env) for name in dir(type(layer)) if not name.startswith("_")]
            raise InputError(f"the env has no method {self.name}. {suggest(self.name, known, advice='')}".strip())
        return candidates[0](*copy.deepcopy(self.arguments), **copy.deepcopy(self.keywords))


class CallLog:
    """Calls before the first reset are not recorded, since `on_start` makes them again at every launch."""

    def __init__(self, is_kept: bool) -> None:
        self.is_kept = is_kept
        self.has_begun = False
        self.earlier: list[Call] = []
        self.recent: dict[int, list[Call]] = {}  # by the number of actions that came before the call

    def record(self, position: int, call: Call) -> None:
        if self.is_kept and self.has_begun:
            self.recent.setdefault(position, []).append(call)

    def begin(self) -> None:
        """Mark the seeded reset from which a resume will replay."""
        self.has_begun = True
        if self.recent:
            self.earlier = _latest_of_each_method([*self.earlier, *chain(*self.recent.values())])
            self.recent = {}

    def save(self) -> dict[str, Any]:
        return {"earlier_calls": self.earlier, "recent_calls": self.recent}

    def repeat_earlier(self, saved: dict[str, Any], make: Callable[[Call], Any]) -> None:
        """Repeat the calls from before that reset on a new env, because their effects may survive a reset."""
        self.earlier = [Call(*fields) for fields in saved.get("earlier_calls", [])]
        for call in self.earlier:
            # A call that reads an episode's state fails before a reset. If that matters, the fingerprint will differ.
            with suppress(Exception):
                make(call)

    def repeat_all(self, saved: dict[str, Any], make: Callable[[Call], Any]) -> None:
        """Repeat all the saved calls, when the episode in progress cannot be replayed."""
        recent = chain(*saved.get("recent_calls", {}).values())
        self.recent = {}
        self.repeat_earlier({"earlier_calls": [*saved.get("earlier_calls", []), *recent]}, make)


def calls_at(saved: dict[str, Any], position: int) -> list[Call]:
    return [Call(*fields) for fields in saved.get("recent_calls", {}).get(position, [])]


def _latest_of_each_method(calls: list[Call]) -> list[Call]:
    counts = Counter[str]()
    kept = []
    for call in reversed(calls):
        counts[call.name] += 1
        if counts[call.name] <= MAX_EARLIER_CALLS:
            kept.append(call)
    return kept[::-1]
