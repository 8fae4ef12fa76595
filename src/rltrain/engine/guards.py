"""Compiles a function that a user's code takes part in, under the guards of `torch.compile`.

Dynamo, the front end of `torch.compile`, reads the function's bytecode. It gives a graph that reads only tensors,
and guards that notice on every call whether a Python value behind that graph has changed.
It also repeats whatever the function does to Python objects. The graph is then built like any other.
"""

import hashlib
import random
import re
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from rltrain.engine.fallbacks import StaleGraphError, UntraceableError, torch_silenced
from rltrain.engine.graphs import Graph, GraphBuilder
from rltrain.engine.torch_internals import TorchDynamoException, TracingContext, dynamo_config
from rltrain.maths.trees import collect_leaves

_SETTINGS = {
    "trace_autograd_ops": True,  # so that the gradient and the optimiser are in the same graph as the loss
    "allow_rnn": True,
    "skip_nnmodule_hook_guards": False,
    "use_numpy_random_stream": True,  # or it would draw from torch's generator in place of NumPy's
    "specialize_float": True,
}
SCALAR_BYTES = 8
# A guard on a value, as against one on an address, which differs from process to process.
_EQUALS_NUMBER = re.compile(r"[LG]\[.* (?:==|is) (True|False|[-+.e\d]+)")


class _GuardsHoldError(Exception):
    """Ends a call whose only purpose was to try the guards."""


class GuardedFunction:
    """For arguments of one form. After `trace`, a call either gives the eager result or raises `StaleGraphError`."""

    def __init__(self, function: Callable[..., Any], builder: GraphBuilder) -> None:
        def entry(*arguments: Any) -> Any:
            torch.empty(0)  # with no operation there would be no graph, and nothing to end a trial of the guards
            return function(*arguments)

        # Dynamo keeps its graphs with a function's code and globals, so this one gets its own.
        own_entry = FunctionType(entry.__code__.replace(), dict(globals()), closure=entry.__closure__)
        self.compiled = torch.compile(own_entry, backend=self._take_graph, fullgraph=True, dynamic=False)
        self.builder = builder
        self.graph: Graph | None = None
        self.has_gradients_on = torch.is_grad_enabled()
        self.is_trying_guards = False
        self.draws_in_python = True

    def trace(self, arguments: tuple[Any, ...]) -> str:
        """Return a checksum of the graph and the numbers that it was traced with. This changes nothing."""
        self.arguments = arguments
        try:
            with dynamo_config.patch(_SETTINGS), torch_silenced(), self._only_trying_guards():
                before = random.getstate()
                try:
                    self.compiled(*arguments)
                finally:
                    self.draws_in_python = random.getstate() != before
        except TorchDynamoException as error:
            frames = [(frame.filename, frame.lineno) for frame in getattr(error, "real_stack", None) or ()]
            raise UntraceableError(f"torch.compile cannot follow it{_place(frames)} (see train.log)") from error
        for node in self.module.graph.find_nodes(op="call_method", target="item"):
            frames = re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")
            raise UntraceableError(f"it turns a tensor into a Python number{_place(frames)}")
        conditions = [condition for guard in self.guards for condition in guard.code_list or ()]
        numbers = sorted(found[1] for condition in conditions if (found := _EQUALS_NUMBER.fullmatch(condition)))
        return hashlib.sha256(repr((self.module.code, numbers)).encode()).hexdigest()

    def build(self) -> None:
        """Turn the traced graph into machine code. The function's own arguments, and single numbers, are passed on
        each call, and the graph holds its other inputs."""
        inputs, self.inputs = self.inputs, ()
        own = set(collect_leaves(self.arguments, []))
        self.passed = [number for number, tensor in enumerate(inputs) if tensor in own or _is_plain_number(tensor)]
        self.held = {number: tensor for number, tensor in enumerate(inputs) if number not in self.passed}
        self.addresses = [tensor.data_ptr() for tensor in self.held.values()]
        self.held_memory = set(map(_memory, self.held.values()))

        def function(*passed: Tensor) -> Any:
            by_number = self.held | dict(zip(self.passed, passed))
            return tuple(self.module(*(by_number[number] for number in sorted(by_number))))

        self.graph = self.builder.build(function, tuple(inputs[number] for number in self.passed))

    def __call__(self, arguments: tuple[Any, ...]) -> Any:
        self.arguments = arguments
        # Dynamo draws from Python's generator before it calls the graph, which may still turn out to be stale.
        before = random.getstate() if self.draws_in_python else None
        try:
            with torch.compiler.set_stance("fail_on_recompile"):
                return self.compiled(*arguments)
        except (RuntimeError, StaleGraphError) as error:
            if before:
                random.setstate(before)
            if "fail_on_recompile" in str(error):
                raise StaleGraphError(_failed_guard(str(error))) from error
            raise

    def check(self) -> None:
        """Raise `StaleGraphError` if the latest call could not be repeated. This changes nothing."""
        with self._only_trying_guards(), torch.set_grad_enabled(self.has_gradients_on):
            self(self.arguments)

    @contextmanager
    def _only_trying_guards(self) -> Iterator[None]:
        before = random.getstate() if self.draws_in_python else None
        self.is_trying_guards = True
        try:
            with suppress(_GuardsHoldError):
                yield
        finally:
            self.is_trying_guards = False
            if before:
                random.setstate(before)

    def _take_graph(self, module: GraphModule, _: Sequence[Tensor]) -> Callable[..., Any]:
        self.module = module
        self.guards = list(TracingContext.get().guards_context.dynamo_guards)
        return self._run

    def _run(self, *inputs: Tensor) -> Any:
        if self.graph is None:
            self.inputs = inputs
            raise _GuardsHoldError
        if [inputs[number].data_ptr() for number in self.held] != self.addresses:
            raise StaleGraphError("a tensor that it reads is replaced by another")
        if self.is_trying_guards:
            raise _GuardsHoldError
        passed = [inputs[number] for number in self.passed]
        if self._would_miss_a_write(passed, self.graph):
            return self.module(*inputs)
        return self.graph.run([tensor.contiguous() for tensor in passed])

    def _would_miss_a_write(self, passed: list[Tensor], graph: Graph) -> bool:
        """A graph takes each argument for a contiguous tensor that shares its memory with no other."""
        memory = list(map(_memory, passed))
        return not self.held_memory.isdisjoint(memory) or any(
            memory.count(memory[number]) > 1 or not passed[number].is_contiguous() for number in graph.changed_arguments
        )


def _is_plain_number(tensor: Tensor) -> bool:
    return not tensor.dim() and not tensor.requires_grad and tensor.untyped_storage().nbytes() <= SCALAR_BYTES


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _failed_guard(message: str) -> str:
    """Name the value in a line of Dynamo's, such as `- 0/0: function.__self__.terms[0].weight == 0.5`."""
    found = re.search(r"- \S+/\d+: .*?(?:function|G\['\w+'\])((?:\.\w+|\[[^]]*\])+)", message)
    path = found[1].rpartition(".__self__")[2] if found else ""
    path = re.sub(r"(?:^|\._modules|\._buffers|\._parameters|\.__dict__)\['(\w+)'\]", r".\1", path)
    return f"{path.lstrip('.') or 'a Python value that it reads'} changes"


def _place(frames: Sequence[tuple[str, Any]]) -> str:
    """Return the last line outside rltrain and torch, as in " at my_ppo.py:12"."""
    libraries = str(Path(__file__).parents[1]), str(Path(torch.__file__).parent), sysconfig.get_path("stdlib")
    own = [f" at {Path(file).name}:{line}" for file, line in frames if not file.startswith(libraries)]
    return own[-1] if own else ""
