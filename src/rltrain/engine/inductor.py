"""Has Inductor, torch's code generator, turn a traced graph into machine code."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.fx import GraphModule

from rltrain.engine.linker import Kernel, link
from rltrain.engine.program import Program
from rltrain.engine.program_cache import build_target
from rltrain.engine.torch_internals import (
    AsyncCompile,
    CppPythonBindingsCodeCache,
    CppScheduling,
    FakeTensorMode,
    ShapeEnv,
    TracingContext,
    compile_fx,
    compile_fx_inner,
    lowering_config,
    tracing,
)


def generate_code(graph: GraphModule, examples: list[Tensor]) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """A function of a list like `examples`, which it may empty. Where the graph allows, it is a `Program`."""
    build = CppPythonBindingsCodeCache.load_pybinding
    deferred = patch.object(AsyncCompile, "cpp_pybinding", lambda _, types, source: Kernel(types, source, build))
    signature = _signature(graph)
    bare = []

    def compile_inner(lowered: GraphModule, *arguments: Any, **keywords: Any) -> Any:
        is_whole = _signature(lowered) == signature
        code = compile_fx_inner(lowered, *arguments, **keywords)
        if is_whole:
            bare.append(getattr(code, "current_callable", None))
        return code

    options = {
        "compile_threads": 1,  # worker processes would cost more memory and time than these small graphs repay
        "size_asserts": False,
        "pattern_matcher": not examples[0].is_cpu,  # it would undo cpu_kernels.py
        "cpp.vec_isa_ok": True,  # or it builds a test program for each kind of vector, which takes ten seconds
        "cpp.threads": torch.get_num_threads(),  # stated, so that it is part of the cache's key
    }
    # Inductor uses its cache of generated code only where there is a ShapeEnv.
    cached = tracing(TracingContext(FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)))
    # The fusion of outer loops gains nothing at these sizes, and fails on some graphs that write in place.
    unfused = patch.object(CppScheduling, "can_fuse_vertical_outer_loop", lambda *_: False)
    # Inductor's key leaves the processor out, and a loop written for 16 lanes but built for 8 skips half its values.
    for_this_processor = torch.compiler.config.patch(cache_key_tag=build_target())  # type: ignore[attr-defined]
    with (
        torch.no_grad(),
        nullcontext() if examples[0].is_cpu else _deterministic(),
        cached,
        for_this_processor,
        deferred,
        unfused,
        lowering_config.patch(enable_autograd_cache=False),  # a hit skips compile_inner
    ):
        wrapped: Any = compile_fx(graph, examples, compile_inner, options, ignore_shape_env=True)
    # Torch's wrappers cost as much as a small network's forward pass. They are needed only where lowering merged
    # inputs, or left a write for them to do, and either shows in the signature.
    if len(bare) != 1 or not bare[0]:
        return lambda tensors: wrapped(*tensors)
    if not examples[0].is_cpu or not (linked := link(bare[0], examples)):
        return bare[0]
    function = build(linked.types, f"// {build_target()}\n{linked.source}")
    return Program(function.__self__.__file__, linked.scratch_bytes, linked.outputs)


@contextmanager
def _deterministic() -> Iterator[None]:
    """For a GPU, Inductor would pick kernels by timing them, and turn max-pooling's gradient into atomic adds.

    torch's switch also sets Inductor's own `deterministic` option.
    """
    was_on = torch.are_deterministic_algorithms_enabled()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=warned_only)


def _signature(graph: GraphModule) -> tuple[int, int]:
    """How many inputs and outputs it has."""
    return len(graph.graph.find_nodes(op="placeholder")), len(graph.graph.output_node().args[0])  # type: ignore[arg-type]
