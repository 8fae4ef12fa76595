"""Compiles a function of tensors, backward pass and optimiser included, into one graph.

It leans on torch's unstable interfaces, so any failure falls back to eager code.

A function is traced once for each set of argument shapes. Tensors that it reaches other than through its
arguments (weights, optimiser moments, scheduled values) become inputs of the graph, so changing them *in place*
needs no new trace. Python values are fixed at the trace. No guards run on a call, which for small networks
would cost as much as the arithmetic.
"""

import logging
import os
import shutil
import signal
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from rltrain.maths.trees import builder_of, collect_leaves, copy_into, with_leaves
from rltrain.system.signals import STOP_SIGNALS

log = logging.getLogger("rltrain")


def missing_compiler(device: torch.device) -> str | None:
    """Why compiling cannot work here, or None."""
    if device.type not in ("cpu", "cuda"):
        return f"compiling is not supported on {device.type}"
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"]
    return None if any(map(shutil.which, names)) else f"no C++ compiler was found (install {names[0]})"


class Compiler:
    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.graphs = 0
        # Vectors whose slices are used as parameters. A graph takes the whole vector as one input.
        self.flat_vectors: list[Tensor] = []

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        compiled: dict[tuple[torch.Size, ...], Callable[[list[Tensor]], Any]] = {}

        def call(*arguments: Any) -> Any:
            leaves = collect_leaves(arguments, [])  # also when eager, so that a short trial finds a wrong argument
            if not self.enabled:
                return function(*arguments)
            inputs = [tensor.contiguous() for tensor in leaves]
            shapes = tuple([tensor.shape for tensor in inputs])
            if shapes in compiled:
                return compiled[shapes](inputs)
            try:
                with _undisturbed():
                    compiled[shapes], result = self._compile_and_call(function, arguments, inputs)
            except Exception as error:
                log.debug("Compiling failed.", exc_info=True)
                log.warning("Compiling failed (%s; see train.log), so training is eager.", type(error).__name__)
                self.enabled = False
                return function(*arguments)
            return result

        return call

    def _compile_and_call(
        self, function: Callable[..., Any], arguments: Any, inputs: list[Tensor]
    ) -> tuple[Callable[[list[Tensor]], Any], Any]:
        """The compiled function, and its first result. Triton builds a GPU's kernels only as each is first called."""
        # Imported here, where a failure only makes training eager.
        from rltrain.engine.inductor import generate_code
        from rltrain.engine.tracing import trace, written_inputs

        results = []

        def flat_function(*tensors: Tensor) -> list[Tensor]:
            results.append(function(*with_leaves(arguments, tensors)))
            return collect_leaves(results[-1:], [])

        # Clones keep equal inputs apart.
        examples = [tensor.clone() for tensor in inputs]
        with torch.random.fork_rng(devices=[]):
            graph, held = trace(flat_function, examples, self.flat_vectors)
            written = list(compress(inputs + held, written_inputs(graph)))
            kernel = generate_code(graph, [*examples, *held])

        build_result = builder_of(results[-1])

        def run(tensors: list[Tensor]) -> Any:
            return build_result(iter(kernel(tensors + held)))

        with _undone_on_failure(written):
            result = run(inputs)
        self.graphs += 1
        return run, result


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
    silenced = logging.root.manager.disable
    logging.disable(logging.WARNING)  # torch's loggers print straight to the terminal
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(silenced)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
