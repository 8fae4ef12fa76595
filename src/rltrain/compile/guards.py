"""Compiles a function that involves a user's code, under the guards of `torch.compile`.

Dynamo, the front end of `torch.compile`, reads the function's bytecode. It produces a graph that reads only tensors,
and guards that check on every call whether a Python value behind that graph has changed. It also replays the function's
side effects on Python objects. The graph is then built like any other.
"""

import hashlib
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from rltrain.compile.dynamo_limits import check_traceable, faithful_tracing, untraceable_error
from rltrain.compile.fallbacks import NotBuiltError, StaleGraphError, torch_silenced
from rltrain.compile.graphs import Graph, GraphBuilder
from rltrain.compile.program_cache import storage_address
from rltrain.compile.torch_internals import TorchDynamoException, TracingContext
from rltrain.maths.trees import collect_leaves

SCALAR_BYTES = 8
# This matches guards on values. Guards on addresses are left out, because they differ from process to process.
_EQUALS_VALUE = re.compile(r"[LG]\[.* (?:==|is) (True|False|[-+.e\d]+|'.*')")


class _GuardsPassedError(Exception):
    """Ends a call whose only purpose was to check the guards."""


class GuardedFunction:
    """One guarded graph. A call returns what eager code would, or raises `StaleGraphError` or `NotBuiltError`."""

    def __init__(self, function: Callable[..., Any], builder: GraphBuilder) -> None:
        def entry(*arguments: Any) -> Any:
            torch.empty(0)  # without an operation there would be no graph, and `_run` would never be called
            return function(*arguments)

        # Dynamo caches graphs on a function's code object and globals, so each instance gets copies of both.
        private_entry = FunctionType(entry.__code__.replace(), dict(globals()), closure=entry.__closure__)
        self.compiled = torch.compile(private_entry, backend=self._take_graph, fullgraph=True, dynamic=False)
        self.builder = builder
        self.graph: Graph | None = None
        self.inputs: Sequence[Tensor] = ()  # the inputs that `build` will use
        self.replaced: set[int] = set()  # the indices of inputs that the user's code has replaced with new tensors
        self.has_gradients_on = torch.is_grad_enabled()
        self.is_checking_guards = False

    def trace(self, arguments: tuple[Any, ...]) -> str:
        """Trace the function without side effects. Return a checksum of the graph and of the values that it guards."""
        self.arguments = arguments
        try:
            with faithful_tracing(), torch_silenced(), suppress(NotBuiltError):
                self.compiled(*arguments)
        except TorchDynamoException as error:
            raise untraceable_error(error) from error
        check_traceable(self.module, self.guards)
        conditions = [condition for guard in self.guards for condition in guard.code_list or ()]
        values = sorted(match[1] for condition in conditions if (match := _EQUALS_VALUE.fullmatch(condition)))
        return hashlib.sha256(repr((self.module.code, values)).encode()).hexdigest()

    def build(self) -> None:
        """Turn the traced graph into machine code.

        The function's arguments, scalars and replaced tensors are passed on each call. The other inputs are bound once,
        as the graph's closure. The arithmetic is the same either way.
        """
        inputs, self.inputs = self.inputs, ()
        argument_tensors = set(collect_leaves(self.arguments, []))
        self.passed = [
            index
            for index, tensor in enumerate(inputs)
            if tensor in argument_tensors or _is_scalar(tensor) or index in self.replaced
        ]
        self.closure = {index: tensor for index, tensor in enumerate(inputs) if index not in self.passed}
        self.addresses = [tensor.data_ptr() for tensor in self.closure.values()]
        self.closure_storages = set(map(storage_address, self.closure.values()))
        self.weights = [tensor for tensor in inputs if tensor.requires_grad]

        def function(*passed: Tensor) -> Any:
            by_index = self.closure | dict(zip(self.passed, passed))
            return tuple(self.module(*(by_index[index] for index in sorted(by_index))))

        self.graph = self.builder.build(function, tuple(inputs[index] for index in self.passed))

    def __call__(self, arguments: tuple[Any, ...]) -> Any:
        self.arguments = arguments
        try:
            with torch.compiler.set_stance("fail_on_recompile"):
                return self.compiled(*arguments)
        except RuntimeError as error:
            if "fail_on_recompile" in str(error):
                raise StaleGraphError(_failed_guard(str(error))) from error
            raise

    def check(self) -> None:
        """Raise `StaleGraphError` if the guards would now reject the latest call. This has no side effects."""
        self.is_checking_guards = True
        try:
            with suppress(_GuardsPassedError), torch.set_grad_enabled(self.has_gradients_on):
                self(self.arguments)
        finally:
            self.is_checking_guards = False

    def _take_graph(self, module: GraphModule, _: Sequence[Tensor]) -> Callable[..., Any]:
        self.module = module
        self.guards = list(TracingContext.get().guards_context.dynamo_guards)
        return self._run

    def _run(self, *inputs: Tensor) -> Any:
        """Run the graph. Dynamo calls this once its guards pass, and an error here leaves no side effects."""
        if any(tensor._backward_hooks for tensor in (self.weights if self.graph else inputs)):
            raise StaleGraphError("a weight has a gradient hook, which may read anything")
        if self.graph and [inputs[index].data_ptr() for index in self.closure] != self.addresses:
            self._note_replaced(inputs)
        if self.is_checking_guards:
            raise _GuardsPassedError
        if self.graph is None:
            self.inputs = inputs
            raise NotBuiltError
        passed = [inputs[index] for index in self.passed]
        if self._would_miss_a_write(passed, self.graph):
            return self.module(*inputs)
        return self.graph.run([tensor.contiguous() for tensor in passed])

    def _note_replaced(self, inputs: Sequence[Tensor]) -> None:
        moved = {index for index, address in zip(self.closure, self.addresses) if inputs[index].data_ptr() != address}
        if any(inputs[index].requires_grad for index in moved):
            raise StaleGraphError("a weight that it reads is replaced by another")
        self.replaced |= moved
        self.graph = None

    def _would_miss_a_write(self, passed: list[Tensor], graph: Graph) -> bool:
        """Return whether a passed tensor aliases the closure, or a written one is aliased or not contiguous."""
        storages = list(map(storage_address, passed))
        return not self.closure_storages.isdisjoint(storages) or any(
            storages.count(storages[index]) > 1 or not passed[index].is_contiguous()
            for index in graph.written_arguments
        )


def _is_scalar(tensor: Tensor) -> bool:
    return not tensor.dim() and not tensor.requires_grad and tensor.untyped_storage().nbytes() <= SCALAR_BYTES


def _failed_guard(message: str) -> str:
    """Name the changed value in a Dynamo message such as `- 0/0: function.__self__.terms[0].weight == 0.5`."""
    match = re.search(r"- \S+/\d+: .*?(?:function|G\['\w+'\])((?:\.\w+|\[[^]]*\])+)", message)
    path = match[1].rpartition(".__self__")[2] if match else ""
    path = re.sub(r"(?:^|\._modules|\._buffers|\._parameters|\.__dict__)\['(\w+)'\]", r".\1", path)
    name = f"self{path.removeprefix('.algorithm')}" if match and "__self__" in match[1] else path.lstrip(".")
    return f"{name or 'a Python value that it reads'} changes"
