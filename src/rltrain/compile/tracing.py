"""Records a function of tensors as one graph, without changing any tensor."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from rltrain.compile.cpu_substitutes import SUBSTITUTES
from rltrain.compile.fallbacks import UntraceableError
from rltrain.compile.program_cache import storage_address, written_operands
from rltrain.compile.torch_internals import make_fx, no_dispatch
from rltrain.compile.torch_runtime import TorchDispatchMode


def trace(
    function: Callable[..., list[Tensor]], examples: list[Tensor], flat_vectors: list[Tensor]
) -> tuple[GraphModule, list[Tensor]]:
    """Return the graph, and the closure that it takes after the arguments. A flat vector stands for all its slices."""

    def without_effects(*tensors: Tensor) -> list[Tensor]:
        with _UndoWrites():
            return function(*tensors)

    substitutes = SUBSTITUTES if all(example.is_cpu for example in examples) else None
    with _without_onednn():
        traced = make_fx(without_effects, substitutes, tracing_mode="fake", _allow_non_fake_inputs=True)(*examples)
    return _lift_closure(traced, flat_vectors)


@contextmanager
def _without_onednn() -> Iterator[None]:
    """Turn oneDNN off, because its LSTM has no backward pass in a graph. Convolutions trace the same either way."""
    onednn: Any = torch.backends.mkldnn
    was_on, onednn.enabled = onednn.enabled, False
    try:
        yield
    finally:
        onednn.enabled = was_on


def written_inputs(graph: GraphModule) -> list[int]:
    """Return the indices of the inputs that the graph writes in place, directly or through a view."""
    return [index for index, node in enumerate(graph.graph.find_nodes(op="placeholder")) if _is_written(node)]


def _is_written(node: torch.fx.Node) -> bool:
    # A target that has no `is_view`, such as `getitem`, may return a view.
    views = [user for user in node.users if getattr(user.target, "is_view", True)]
    is_operand = any(node in written_operands(user.target, user.args, user.kwargs) for user in node.users)
    return is_operand or any(map(_is_written, views))


def _lift_closure(traced: GraphModule, flat_vectors: list[Tensor]) -> tuple[GraphModule, list[Tensor]]:
    """Turn the tensors that tracing recorded as constants into further inputs, and return the new graph and them."""
    graph = traced.graph
    closure: dict[int, tuple[torch.fx.Node, Tensor]] = {}
    for node in [node for node in graph.nodes if node.op == "get_attr"]:
        tensor = getattr(traced, node.target)
        address = storage_address(tensor)
        source = next((flat for flat in flat_vectors if flat.data_ptr() == address), tensor)
        if id(source) not in closure:
            with graph.inserting_before(next(other for other in graph.nodes if other.op != "placeholder")):
                closure[id(source)] = graph.placeholder(f"closure_{len(closure)}"), source.detach()
        replacement = closure[id(source)][0]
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
    return GraphModule(torch.nn.Module(), graph), [tensor for _, tensor in closure.values()]


class _UndoWrites(TorchDispatchMode):
    """Undoes the writes that tracing really performs, such as `count.add_(1)` on a tensor of the closure.

    Tracing computes such arithmetic for real, so `(count * 2).item()` would become a constant. That is refused.
    """

    def __enter__(self) -> Any:
        self.written: list[tuple[Tensor, Tensor]] = []
        return super().__enter__()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.data_dependent_output in operation.tags:
            raise UntraceableError("it turns a tensor into a Python number")
        if operation._schema.is_mutable and all(type(arg) is Tensor for arg in args if isinstance(arg, Tensor)):
            with no_dispatch():
                self.written += [(arg, arg.clone()) for arg in args[:1] if isinstance(arg, Tensor)]
        return operation(*args, **kwargs or {})

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        with no_dispatch():
            for tensor, before in reversed(self.written):
                tensor.copy_(before)
