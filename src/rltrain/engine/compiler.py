"""Compiles a function of tensors, backward pass and optimiser included, into one graph.

Only this file, inductor.py and cpu_kernels.py lean on torch's unstable interfaces. A failure falls back to eager code.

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
from typing import Any

import torch
from torch import Tensor
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from rltrain.engine.cpu_kernels import SUBSTITUTES
from rltrain.engine.inductor import generate_code
from rltrain.maths.trees import collect_leaves, tree_map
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
            if shapes not in compiled:
                try:
                    with _undisturbed():
                        compiled[shapes] = self._compile(function, arguments, inputs)
                except Exception as error:
                    log.debug("Compiling failed.", exc_info=True)
                    log.warning("Compiling failed (%s; see train.log), so training is eager.", type(error).__name__)
                    self.enabled = False
                    return function(*arguments)
            return compiled[shapes](inputs)

        return call

    def _compile(
        self, function: Callable[..., Any], arguments: Any, inputs: list[Tensor]
    ) -> Callable[[list[Tensor]], Any]:
        from torch.fx.experimental.proxy_tensor import make_fx

        results = []

        def flat_function(*tensors: Tensor) -> list[Tensor]:
            with _UndoWrites():
                results.append(function(*_refill(arguments, tensors)))
            return collect_leaves(results[-1:], [])

        # Clones keep equal inputs apart.
        examples = [tensor.clone() for tensor in inputs]
        substitutes = SUBSTITUTES if inputs[0].device.type == "cpu" else None
        traced = make_fx(flat_function, substitutes, tracing_mode="fake", _allow_non_fake_inputs=True)(*examples)
        graph, held = self._lift_held_tensors(traced)
        kernel = generate_code(graph, [*examples, *held])
        self.graphs += 1
        return lambda tensors: _refill(results[-1], kernel(tensors + held))

    def _lift_held_tensors(self, traced: torch.fx.GraphModule) -> tuple[torch.fx.GraphModule, list[Tensor]]:
        """Turn the tensors that tracing recorded as constants into further inputs."""
        graph = traced.graph
        first_operation = next(node for node in graph.nodes if node.op != "placeholder")
        held: dict[int, tuple[torch.fx.Node, Tensor]] = {}
        constants = [node for node in graph.nodes if node.op == "get_attr"]
        sources = []
        for node in constants:
            tensor = getattr(traced, node.target)
            address = tensor.untyped_storage().data_ptr()
            source = next((flat for flat in self.flat_vectors if flat.data_ptr() == address), tensor)
            if id(source) not in held:
                with graph.inserting_before(first_operation):
                    held[id(source)] = graph.placeholder(f"held_{len(held)}"), source.detach()
            sources.append((tensor, source))
        for node, (tensor, source) in zip(constants, sources):
            replacement = held[id(source)][0]
            if source is not tensor:
                with graph.inserting_before(node):
                    view = (replacement, list(tensor.shape), list(tensor.stride()), tensor.storage_offset())
                    replacement = graph.call_function(torch.ops.aten.as_strided.default, view)
            node.replace_all_uses_with(replacement)
            graph.erase_node(node)
        for node in graph.nodes:
            node.meta.clear()
            if node.target is torch.ops.aten.view.default:  # compiling may change the strides that allowed a view
                node.target = torch.ops.aten.reshape.default
        return torch.fx.GraphModule(torch.nn.Module(), graph), [tensor for _, tensor in held.values()]


class _UndoWrites(TorchDispatchMode):
    """Tracing computes nothing, except arithmetic between a held tensor and a number: `count.add_(1)` really adds."""

    def __enter__(self) -> Any:
        self.written: list[tuple[Tensor, Tensor]] = []
        return super().__enter__()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation._schema.is_mutable and all(type(each) is Tensor for each in args if isinstance(each, Tensor)):
            with no_dispatch():
                self.written += [(each, each.clone()) for each in args[:1] if isinstance(each, Tensor)]
        return operation(*args, **kwargs or {})

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        with no_dispatch():
            for tensor, before in reversed(self.written):
                tensor.copy_(before)


def _refill(tree: Any, tensors: Any) -> Any:
    remaining = iter(tensors)
    return tree_map(lambda _: next(remaining), tree)


@contextmanager
def _undisturbed() -> Iterator[None]:
    """The C++ compiler inherits blocked signals, so a Ctrl-C that asks for a save does not kill it."""
    silenced = logging.root.manager.disable
    logging.disable(logging.WARNING)  # torch's loggers print straight to the terminal
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(silenced)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
