"""Compiles a function of tensors, backward pass and optimiser included, into one graph.

A function is traced once for each structure, shape and dtype of its arguments. The other tensors that it uses, such as
weights and optimiser moments, are its closure. They become inputs of the graph too, so changing them in place needs no
new trace. Python values are fixed at the trace. rltrain's own code never changes those, so its graphs run with no
guards. Once a user's code takes part, every function runs under the guards of `torch.compile`.

A function that cannot be compiled, or whose guards fail, runs eagerly from then on. The others stay compiled.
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
    """Return the reason why compiling cannot work on this machine and device, or None if it can."""
    if device.type not in ("cpu", "cuda"):
        return f"compiling is not supported on {device.type}"
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"]
    return None if any(map(shutil.which, names)) else f"no C++ compiler was found (install {names[0]})"


class Compiler:
    def __init__(self, enabled: bool, captures: bool = False) -> None:
        """Create a compiler. With `captures`, each compiled function is captured and replayed as a CUDA graph."""
        self.enabled = enabled
        self.builder = GraphBuilder(captures)
        self.is_guarded = False
        self.may_be_guarded = False  # whether it is, or a callback may make it so at any time
        self.functions: list[CompiledFunction] = []
        self.eager: dict[str, str] = {}  # why each eager function is not compiled, by its key
        self.failures = 0  # the fallbacks whose cause may lie in this process, and not in the function's code
        self.traces: dict[str, str] = {}  # a checksum of each guarded graph
        self.reused: Any = None  # the samples that `reusing` was given
        self.repeats: dict[CompiledFunction, Callable[[Tensor], Any]] = {}

    @property
    def captures(self) -> bool:
        return self.builder.captures

    @property
    def failure(self) -> str | None:
        """Return the reason why the first function fell back to eager code, or None if none has."""
        return next(iter(self.eager.values()), None)

    def __call__(self, function: Callable[..., Any], name: str = "") -> Callable[..., Any]:
        """Return a function that compiles `function` on its first call. Warnings refer to it as `name`."""
        name = name or getattr(function, "__qualname__", type(function).__name__)
        self.functions.append(CompiledFunction(self, function, name, key=str(len(self.functions))))
        return self.functions[-1].call

    @contextmanager
    def reusing(self, samples: Any) -> Iterator[None]:
        """Promise that calls `function(samples, indices)` in this block differ only in the values of their indices.

        After the first such call, the samples are not examined again, nor copied into a CUDA graph.
        """
        self.reused = samples
        try:
            yield
        finally:
            self.reused = None
            self.repeats.clear()

    def guard(self) -> None:
        """Run every function under guards from now on, because a user's code takes part."""
        self.is_guarded = self.may_be_guarded = True

    def check_guards(self) -> None:
        """Check the guards between updates. A run resumed here would trace the new values, and miss the change."""
        if self.is_guarded:
            for function in self.functions:
                function.check_guards()

    def save(self) -> dict[str, Any]:
        return {"eager": self.eager, "traces": self.traces}

    def load(self, saved: dict[str, Any]) -> None:
        """Keep eager the functions that the saved run ran eagerly, because eager code rounds differently."""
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
        compiler = self.compiler
        if (repeat := compiler.repeats.get(self)) and arguments[0] is compiler.reused:
            return repeat(arguments[1])
        compiler.repeats.pop(self, None)  # this call overwrites a CUDA graph's copy of the samples
        leaves: list[Tensor] = []
        structure: list[Any] = []
        flatten(arguments, leaves, structure)  # also when eager, so that a bad argument fails in a short trial too
        if not compiler.enabled or self.key in compiler.eager or compiler.builder.is_building:
            return self.function(*arguments)
        if compiler.is_guarded:
            return self._call_guarded(arguments, leaves, structure)
        if (graph := self.graphs.get(tuple(structure))) is None:
            try:
                with _shielded():
                    graph = self.graphs[tuple(structure)] = compiler.builder.build(self.function, arguments)
            except Exception as error:
                return self._fall_back(error, arguments)
        leaves = [leaf.contiguous() for leaf in leaves]
        if arguments[0] is compiler.reused is not None:
            compiler.repeats[self] = lambda indices: graph.repeat([*leaves[:-1], indices.contiguous()])
        return graph.run(leaves)

    def _call_guarded(self, arguments: tuple[Any, ...], leaves: list[Tensor], structure: list[Any]) -> Any:
        # Dynamo also guards the arguments' strides and aliasing, so each combination of those gets its own graph.
        first_indices: dict[int, int] = {}
        layouts = [(leaf.stride(), first_indices.setdefault(id(leaf), len(first_indices))) for leaf in leaves]
        signature = (*structure, *layouts, torch.is_grad_enabled())
        if guarded := self.guarded.get(signature):
            try:
                return guarded(arguments)
            except StaleGraphError as error:
                return self._fall_back(error, arguments)
            except NotBuiltError:
                pass
        try:
            with _shielded():
                guarded = self.guarded[signature] = guarded or self._trace_guarded(arguments, signature)
                guarded.build()
        except Exception as error:
            return self._fall_back(error, arguments)
        try:
            return guarded(arguments)
        except (StaleGraphError, NotBuiltError):  # it reads a value that differs on every call
            return self._fall_back(StaleGraphError("a Python value that it reads changes"), arguments)

    def _trace_guarded(self, arguments: tuple[Any, ...], signature: tuple[Any, ...]) -> "GuardedFunction":
        from rltrain.compile.guards import GuardedFunction  # imported here, so that a failure falls back

        guarded = GuardedFunction(self.function, self.compiler.builder)
        checksum = guarded.trace(arguments)
        graph_key = hashlib.sha256(repr((self.key, signature)).encode()).hexdigest()
        # If a value changed between a resume and this trace, the guards of an uninterrupted run would have failed.
        if self.compiler.traces.setdefault(graph_key, checksum) != checksum:
            raise StaleGraphError("a Python value that it reads changes")
        return guarded

    def check_guards(self) -> None:
        try:
            for guarded in self.guarded.values():
                guarded.check()
        except StaleGraphError as error:
            self._turn_eager(error)

    def _fall_back(self, error: Exception, arguments: tuple[Any, ...]) -> Any:
        result = self.function(*arguments)  # run first, so that an ordinary bug is not blamed on compiling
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
def _shielded() -> Iterator[None]:
    """Hide warnings and block stop signals. The C++ compiler inherits the block, so Ctrl-C does not kill it."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
