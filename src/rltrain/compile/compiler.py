"""Compiles a function of tensors, backward pass and optimiser included, into one graph.

A function is traced once for each form of its arguments. Tensors that it reaches other than through its arguments
(weights, optimiser moments, scheduled values) become inputs of the graph, so changing them in place needs no new trace.
Python values are fixed at the trace. rltrain's own code never changes those, so its graphs run with no guards.
Once a user's code takes part, every function runs under the guards of `torch.compile`.

A function that cannot be compiled, or whose guards fail, is eager from then on. The others stay compiled.
"""

import hashlib
import logging
import os
import shutil
import signal
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rltrain.compile.fallbacks import NotBuiltError, StaleGraphError, UntraceableError, explain
from rltrain.compile.graphs import Graph, GraphBuilder
from rltrain.maths.trees import flatten
from rltrain.system.signals import STOP_SIGNALS

if TYPE_CHECKING:
    from rltrain.compile.guards import GuardedFunction

log = logging.getLogger("rltrain")


def missing_compiler(device: torch.device) -> str | None:
    """Why compiling cannot work here, or None."""
    if device.type not in ("cpu", "cuda"):
        return f"compiling is not supported on {device.type}"
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"]
    return None if any(map(shutil.which, names)) else f"no C++ compiler was found (install {names[0]})"


class Compiler:
    def __init__(self, enabled: bool, captures: bool = False) -> None:
        """One that `captures` replays each compiled function as a CUDA graph."""
        self.enabled = enabled
        self.builder = GraphBuilder(captures)
        self.is_guarded = False
        self.functions: list[CompiledFunction] = []
        self.eager: dict[str, str] = {}  # why a function has turned eager, by its key
        self.failures = 0  # how many turned eager for a cause that may lie in this process, and not in their code
        self.traces: dict[str, str] = {}  # a checksum of each guarded graph

    @property
    def captures(self) -> bool:
        return self.builder.captures

    @property
    def failure(self) -> str | None:
        """Why the first function turned eager."""
        return next(iter(self.eager.values()), None)

    def __call__(self, function: Callable[..., Any], name: str = "") -> Callable[..., Any]:
        """`name` is what a message calls the function."""
        name = name or getattr(function, "__qualname__", type(function).__name__)
        self.functions.append(CompiledFunction(self, function, name, key=str(len(self.functions))))
        return self.functions[-1].call

    def guard(self) -> None:
        """Say that a user's code takes part from now on."""
        self.is_guarded = True

    def check_guards(self) -> None:
        """Call this between updates, because a resume from there would trace with the new values and never notice."""
        if self.is_guarded:
            for function in self.functions:
                function.check_guards()

    def save(self) -> dict[str, Any]:
        return {"eager": self.eager, "traces": self.traces}

    def load(self, saved: dict[str, Any]) -> None:
        """Compile what the saved run would have compiled, since eager code rounds differently."""
        self.eager = dict(saved["eager"])
        self.traces = dict(saved["traces"])
        for reason in self.eager.values():
            log.warning("%s", reason)


class CompiledFunction:
    def __init__(self, compiler: Compiler, function: Callable[..., Any], name: str, key: str) -> None:
        self.compiler = compiler
        self.function = function
        self.name = name
        self.key = key
        self.graphs: dict[tuple[Any, ...], Graph] = {}
        self.guarded: dict[tuple[Any, ...], GuardedFunction] = {}

    def call(self, *arguments: Any) -> Any:
        leaves: list[Tensor] = []
        form: list[Any] = []
        flatten(arguments, leaves, form)  # also when eager, so that a short trial finds a wrong argument
        compiler = self.compiler
        if not compiler.enabled or self.key in compiler.eager:
            return self.function(*arguments)
        if compiler.is_guarded:
            return self._call_guarded(arguments, leaves, form)
        if (graph := self.graphs.get(tuple(form))) is None:
            try:
                with _undisturbed():
                    graph = self.graphs[tuple(form)] = compiler.builder.build(self.function, arguments)
            except Exception as error:
                return self._fall_back(error, arguments)
        return graph.run([leaf.contiguous() for leaf in leaves])

    def _call_guarded(self, arguments: tuple[Any, ...], leaves: list[Tensor], form: list[Any]) -> Any:
        # Dynamo's guards also cover these traits of the arguments. A new one gets a graph of its own.
        first_places: dict[int, int] = {}
        traits = [(leaf.stride(), first_places.setdefault(id(leaf), len(first_places))) for leaf in leaves]
        signature = (*form, *traits, torch.is_grad_enabled())
        if guarded := self.guarded.get(signature):
            try:
                return guarded(arguments)
            except StaleGraphError as error:
                return self._fall_back(error, arguments)
            except NotBuiltError:
                pass
        try:
            with _undisturbed():
                guarded = self.guarded[signature] = guarded or self._trace_guarded(arguments, signature)
                guarded.build()
        except Exception as error:
            return self._fall_back(error, arguments)
        try:
            return guarded(arguments)
        except (StaleGraphError, NotBuiltError):  # it reads something that is new on every call
            return self._fall_back(StaleGraphError("a Python value that it reads changes"), arguments)

    def _trace_guarded(self, arguments: tuple[Any, ...], signature: tuple[Any, ...]) -> "GuardedFunction":
        from rltrain.compile.guards import GuardedFunction  # here, a failure only makes the function eager

        guarded = GuardedFunction(self.function, self.compiler.builder)
        checksum = guarded.trace(arguments)
        place = hashlib.sha256(repr((self.key, signature)).encode()).hexdigest()
        # A value may change between a resume and this trace. The unbroken run's guards would fail then.
        if self.compiler.traces.setdefault(place, checksum) != checksum:
            raise StaleGraphError("a Python value that it reads changes")
        return guarded

    def check_guards(self) -> None:
        try:
            for guarded in self.guarded.values():
                guarded.check()
        except StaleGraphError as error:
            self._turn_eager(error)

    def _fall_back(self, error: Exception, arguments: tuple[Any, ...]) -> Any:
        result = self.function(*arguments)  # first, so that a plain fault in it is not reported as one of compiling
        self._turn_eager(error)
        return result

    def _turn_eager(self, error: Exception) -> None:
        log.debug("%s is not compiled.", self.name, exc_info=error)
        reason = explain(self.name, error)
        log.warning("%s", reason)
        self.compiler.eager[self.key] = reason
        self.compiler.failures += not isinstance(error, StaleGraphError | UntraceableError)
        self.guarded.clear()


@contextmanager
def _undisturbed() -> Iterator[None]:
    """The C++ compiler inherits blocked signals, so a Ctrl-C that asks for a save does not kill it."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
