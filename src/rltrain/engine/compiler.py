"""Compiles a function of tensors, backward pass and optimiser included, into one graph.

It leans on torch's unstable interfaces, so any failure falls back to eager code.

A function is traced once for each set of argument shapes. Tensors that it reaches other than through its
arguments (weights, optimiser moments, scheduled values) become inputs of the graph, so changing them *in place*
needs no new trace. Python values are fixed at the trace. No guards run on a call, which for small networks
would cost as much as the arithmetic. Only where a user's code takes part are its Python values watched.
"""

import logging
import os
import shutil
import signal
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rltrain.engine.cuda_graphs import CapturedGraph, Kernel
from rltrain.engine.frozen_values import FrozenValues
from rltrain.maths.trees import builder_of, collect_leaves, copy_into, with_leaves
from rltrain.system.signals import STOP_SIGNALS
from rltrain.system.tracebacks import last_own_line

log = logging.getLogger("rltrain")

CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"

_FROZEN = (
    "{} changes, and a compiled step would keep its first value, so training is eager. "
    "Make it a tensor, and change that in place with copy_ or add_."
)


class _ChangesPythonError(Exception):
    """A function changes a Python value, which its graph would not."""


def missing_compiler(device: torch.device) -> str | None:
    """Why compiling cannot work here, or None."""
    if device.type not in ("cpu", "cuda"):
        return f"compiling is not supported on {device.type}"
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"]
    return None if any(map(shutil.which, names)) else f"no C++ compiler was found (install {names[0]})"


def _keep_cache_across_reboots() -> None:
    """Inductor's own place is under /tmp, which stays where there is no home to write to."""
    with suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rltrain", "inductor")
        if CACHE_VARIABLE not in os.environ:
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                os.environ[CACHE_VARIABLE] = str(folder)


def _programs_folder() -> Path | None:
    return Path(os.environ[CACHE_VARIABLE], "programs") if CACHE_VARIABLE in os.environ else None


class Compiler:
    def __init__(self, enabled: bool, captures: bool = False) -> None:
        """One that `captures` replays each compiled function as a CUDA graph."""
        if enabled:
            _keep_cache_across_reboots()
        self.enabled = enabled
        self.captures = captures
        self.failure: str | None = None  # why it has turned eager
        self.is_watched: Callable[[str], bool] | None = None  # by a module's name
        self.frozen: list[FrozenValues] = []
        self.graphs = 0
        self.has_announced = False
        self.traced: list[dict[Any, Any]] = []  # each function's graphs
        # Vectors whose slices are used as parameters. A graph takes the whole vector as one input.
        self.flat_vectors: list[Tensor] = []

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        compiled: dict[tuple[torch.Size, ...], tuple[Callable[[list[Tensor]], Any], FrozenValues | None]] = {}
        self.traced.append(compiled)

        def call(*arguments: Any) -> Any:
            leaves = collect_leaves(arguments, [])  # also when eager, so that a short trial finds a wrong argument
            if not self.enabled:
                return function(*arguments)
            inputs = [tensor.contiguous() for tensor in leaves]
            shapes = tuple([tensor.shape for tensor in inputs])
            if found := compiled.get(shapes):
                run, frozen = found
                return function(*arguments) if frozen and self._is_stale(frozen) else run(inputs)
            frozen = FrozenValues(self.is_watched) if self.is_watched else None
            try:
                with _undisturbed():
                    run, result = self._compile_and_call(function, arguments, inputs, frozen)
            except _ChangesPythonError as error:
                self._turn_eager(_FROZEN.format(error))
            except Exception as error:
                log.debug("Compiling failed.", exc_info=True)
                where = last_own_line(error, self.is_watched) if self.is_watched else ""
                self._turn_eager(
                    f"Compiling failed{where} ({type(error).__name__}; see train.log), so training is eager."
                )
            else:
                compiled[shapes] = run, frozen
                self.frozen += [frozen] if frozen else []
                return result
            return function(*arguments)

        return call

    def watch(self, is_watched: Callable[[str], bool]) -> None:
        """From now on. What was traced unwatched is traced again."""
        if self.is_watched is None:
            self.is_watched = is_watched
            for graphs in self.traced:
                graphs.clear()

    def _turn_eager(self, reason: str) -> None:
        log.warning("%s", reason)
        self.failure = reason
        self.enabled = False

    def _is_stale(self, frozen: FrozenValues) -> bool:
        if self.enabled and (name := frozen.first_change()):
            self._turn_eager(_FROZEN.format(name))
        return not self.enabled

    def check_frozen_values(self) -> None:
        """Between updates too, since a resume from there would trace with the new values and never notice."""
        for frozen in self.frozen:
            self._is_stale(frozen)

    def _compile_and_call(
        self, function: Callable[..., Any], arguments: Any, inputs: list[Tensor], frozen: FrozenValues | None
    ) -> tuple[Callable[[list[Tensor]], Any], Any]:
        """The compiled function, and its first result. Triton builds a GPU's kernels only as each is first called."""
        # Imported here, where a failure only makes training eager.
        from rltrain.engine.program import Program
        from rltrain.engine.program_cache import Rehearsal, find_program, store_program

        results = []

        def flat_function(*tensors: Tensor) -> list[Tensor]:
            traced_arguments = with_leaves(arguments, tensors)
            with _changing_nothing(frozen) if frozen else nullcontext():
                results.append(function(*traced_arguments))
            return collect_leaves(results[-1:], [])

        # Clones keep equal inputs apart.
        examples = [tensor.clone() for tensor in inputs]
        # A user's code could read a tensor's values unseen in a rehearsal, which only a trace would refuse.
        folder = None if frozen or not examples[0].is_cpu else _programs_folder()
        with torch.random.fork_rng(devices=[]):
            rehearsal = Rehearsal(flat_function, examples, self.flat_vectors) if folder else None
            kernel: Any
            written: list[Tensor] = []
            if folder and rehearsal and (found := find_program(folder, rehearsal)):
                kernel, held = found
            else:
                kernel, held, written = self._generate(flat_function, examples, inputs)
                if folder and rehearsal and isinstance(kernel, Program):
                    store_program(folder, rehearsal, kernel, held)

        build_result = builder_of(results[-1])
        if self.captures:
            kernel, held = self._capture(kernel, inputs, held, written)

        def run(tensors: list[Tensor]) -> Any:
            return build_result(iter(kernel(tensors + held)))

        with _undone_on_failure(written):
            result = run(inputs)
        self.graphs += 1
        return run, result

    def _capture(
        self, kernel: Kernel, inputs: list[Tensor], held: list[Tensor], written: list[Tensor]
    ) -> tuple[Kernel, list[Tensor]]:
        """The function to call from now on, and the held tensors that it still takes."""
        try:
            return CapturedGraph(kernel, inputs, held, written), []
        except Exception as error:
            log.debug("Capturing failed.", exc_info=True)
            log.warning(
                "Capturing a CUDA graph failed (%s; see train.log), so training goes on without.", type(error).__name__
            )
            self.captures = False
            return kernel, held

    def _generate(
        self, function: Callable[..., list[Tensor]], examples: list[Tensor], inputs: list[Tensor]
    ) -> tuple[Kernel, list[Tensor], list[Tensor]]:
        """Machine code, the held tensors that it takes after `inputs`, and those of both that it may write."""
        if not self.has_announced:
            self.has_announced = True
            log.info("Compiling. The first time for this network on this machine, that can take a minute.")
        from rltrain.engine.inductor import generate_code
        from rltrain.engine.tracing import trace, written_inputs

        with _torch_silenced():
            graph, held = trace(function, examples, self.flat_vectors)
            written = list(compress(inputs + held, written_inputs(graph)))
            return generate_code(graph, [*examples, *held]), held, written


@contextmanager
def _changing_nothing(frozen: FrozenValues) -> Iterator[None]:
    try:
        with frozen.tracing():
            yield
        if name := frozen.first_change():
            raise _ChangesPythonError(name)
    except Exception:
        frozen.undo()
        raise


@contextmanager
def _undone_on_failure(tensors: list[Tensor]) -> Iterator[None]:
    """A graph that fails halfway may have taken half a step, which eager code would then take again."""
    before = [tensor.clone() for tensor in tensors]
    try:
        yield
    except Exception:
        copy_into(tensors, before)
        raise


@contextmanager
def _undisturbed() -> Iterator[None]:
    """The C++ compiler inherits blocked signals, so a Ctrl-C that asks for a save does not kill it."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def _torch_silenced() -> Iterator[None]:
    """Its loggers print straight to the terminal."""
    silenced = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(silenced)
