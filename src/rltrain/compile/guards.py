"""Compiles a function that a user's code takes part in, under the guards of `torch.compile`.

Dynamo, the front end of `torch.compile`, reads the function's bytecode. It gives a graph that reads only tensors,
and guards that notice on every call whether a Python value behind that graph has changed.
It also repeats whatever the function does to Python objects. The graph is then built like any other.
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

from rltrain.compile.dynamo_limits import cannot_follow, check_traceable, faithful_tracing
from rltrain.compile.fallbacks import NotBuiltError, StaleGraphError, torch_silenced
from rltrain.compile.graphs import Graph, GraphBuilder
from rltrain.compile.program_cache import storage_address
from rltrain.compile.torch_internals import TorchDynamoException, TracingContext
from rltrain.maths.trees import collect_leaves

SCALAR_BYTES = 8
# A guard on a value, as against one on an address, which differs from process to process.
_EQUALS_VALUE = re.compile(r"[LG]\[.* (?:==|is) (True|False|[-+.e\d]+|'.*')")


class _GuardsHoldError(Exception):
    """Ends a call whose only purpose was to try the guards."""


class GuardedFunction:
    """For arguments of one form. A call gives the eager result, or raises `StaleGraphError` or `NotBuiltError`."""

    def __init__(self, function: Callable[..., Any], builder: GraphBuilder) -> None:
        def entry(*arguments: Any) -> Any:
            torch.empty(0)  # with no operation there would be no graph, and nothing to end a trial of the guards
            return function(*arguments)

        # Dynamo keeps its graphs with a function's code and globals, so this one gets its own.
        own_entry = FunctionType(entry.__code__.replace(), dict(globals()), closure=entry.__closure__)
        self.compiled = torch.compile(own_entry, backend=self._take_graph, fullgraph=True, dynamic=False)
        self.builder = builder
        self.graph: Graph | None = None
        self.inputs: Sequence[Tensor] = ()  # those to build the graph for
        self.replaced: set[int] = set()  # the numbers of those that the user's code has replaced with new tensors
        self.has_gradients_on = torch.is_grad_enabled()
        self.is_trying_guards = False

    def trace(self, arguments: tuple[Any, ...]) -> str:
        """Return a checksum of the graph and the values that it was traced with. This changes nothing."""
        self.arguments = arguments
        try:
            with faithful_tracing(), torch_silenced(), suppress(NotBuiltError):
                self.compiled(*arguments)
        except TorchDynamoException as error:
            raise cannot_follow(error) from error
        check_traceable(self.module, self.guards)
        conditions = [condition for guard in self.guards for condition in guard.code_list or ()]
        values = sorted(found[1] for condition in conditions if (found := _EQUALS_VALUE.fullmatch(condition)))
        return hashlib.sha256(repr((self.module.code, values)).encode()).hexdigest()

    def build(self) -> None:
        """Turn the traced graph into machine code.

        The function's own arguments, single numbers and replaced tensors are passed on each call.
        The graph holds its other inputs. Its arithmetic is the same either way.
        """
        inputs, self.inputs = self.inputs, ()
        own = set(collect_leaves(self.arguments, []))
        self.passed = [
            number
            for number, tensor in enumerate(inputs)
            if tensor in own or _is_plain_number(tensor) or number in self.replaced
        ]
        self.held = {number: tensor for number, tensor in enumerate(inputs) if number not in self.passed}
        self.addresses = [tensor.data_ptr() for tensor in self.held.values()]
        self.held_memory = set(map(storage_address, self.held.values()))
        self.weights = [tensor for tensor in inputs if tensor.requires_grad]

        def function(*passed: Tensor) -> Any:
            by_number = self.held | dict(zip(self.passed, passed))
            return tuple(self.module(*(by_number[number] for number in sorted(by_number))))

        self.graph = self.builder.build(function, tuple(inputs[number] for number in self.passed))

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
        """Raise `StaleGraphError` if the latest call could not be repeated. This changes nothing."""
        self.is_trying_guards = True
        try:
            with suppress(_GuardsHoldError), torch.set_grad_enabled(self.has_gradients_on):
                self(self.arguments)
        finally:
            self.is_trying_guards = False

    def _take_graph(self, module: GraphModule, _: Sequence[Tensor]) -> Callable[..., Any]:
        self.module = module
        self.guards = list(TracingContext.get().guards_context.dynamo_guards)
        return self._run

    def _run(self, *inputs: Tensor) -> Any:
        """Dynamo calls this once its guards have held. An error here ends the call before it has had any effect."""
        if any(tensor._backward_hooks for tensor in (self.weights if self.graph else inputs)):
            raise StaleGraphError("a weight has a gradient hook, which may read anything")
        if self.graph and [inputs[number].data_ptr() for number in self.held] != self.addresses:
            self._note_replaced(inputs)
        if self.is_trying_guards:
            raise _GuardsHoldError
        if self.graph is None:
            self.inputs = inputs
            raise NotBuiltError
        passed = [inputs[number] for number in self.passed]
        if self._would_miss_a_write(passed, self.graph):
            return self.module(*inputs)
        return self.graph.run([tensor.contiguous() for tensor in passed])

    def _note_replaced(self, inputs: Sequence[Tensor]) -> None:
        moved = {number for number, address in zip(self.held, self.addresses) if inputs[number].data_ptr() != address}
        if any(inputs[number].requires_grad for number in moved):
            raise StaleGraphError("a weight that it reads is replaced by another")
        self.replaced |= moved
        self.graph = None

    def _would_miss_a_write(self, passed: list[Tensor], graph: Graph) -> bool:
        """A graph takes each argument for a contiguous tensor that shares its memory with no other."""
        memory = list(map(storage_address, passed))
        return not self.held_memory.isdisjoint(memory) or any(
            memory.count(memory[number]) > 1 or not passed[number].is_contiguous() for number in graph.changed_arguments
        )


def _is_plain_number(tensor: Tensor) -> bool:
    return not tensor.dim() and not tensor.requires_grad and tensor.untyped_storage().nbytes() <= SCALAR_BYTES


def _failed_guard(message: str) -> str:
    """Name the value in a line of Dynamo's, such as `- 0/0: function.__self__.terms[0].weight == 0.5`."""
    found = re.search(r"- \S+/\d+: .*?(?:function|G\['\w+'\])((?:\.\w+|\[[^]]*\])+)", message)
    path = found[1].rpartition(".__self__")[2] if found else ""
    path = re.sub(r"(?:^|\._modules|\._buffers|\._parameters|\.__dict__)\['(\w+)'\]", r".\1", path)
    name = f"self{path.removeprefix('.algorithm')}" if found and "__self__" in found[1] else path.lstrip(".")
    return f"{name or 'a Python value that it reads'} changes"
