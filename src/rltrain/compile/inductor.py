"""Turns a traced graph into machine code with Inductor, torch's code generator."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor
from torch.fx import GraphModule

from rltrain.compile.cache import build_target, cache_folder, inductor_caching_in
from rltrain.compile.kernels import CppKernels
from rltrain.compile.linker import link
from rltrain.compile.torch_internals import (
    AsyncCompile,
    CppScheduling,
    FakeTensorMode,
    ShapeEnv,
    TracingContext,
    clear_caches,
    compile_fx,
    compile_fx_inner,
    inductor_config,
    lowering_config,
    tracing,
)

Result = TypeVar("Result")


def with_inductor(work: Callable[[], Result]) -> Result:
    """Run `work`, which generates code and calls it for the first time, and return its result.

    Inductor does not verify its cache. So if `work` fails, it runs again with an empty cache. If it then succeeds, the
    usual cache was damaged, and is deleted.
    """
    folder = cache_folder() / "inductor"
    try:
        with _cached_in(folder):
            return work()
    except Exception:
        with tempfile.TemporaryDirectory(prefix="rltrain-") as empty, _cached_in(Path(empty)):
            result = work()
        shutil.rmtree(folder, ignore_errors=True)
        return result


@contextmanager
def _cached_in(folder: Path) -> Iterator[None]:
    clear_caches()
    # Without this setting, Inductor builds a test program for each vector instruction set, which takes ten seconds.
    with inductor_caching_in(folder), inductor_config.patch({"cpp.vec_isa_ok": True}):
        yield


def generate_code(graph: GraphModule, examples: list[Tensor]) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """Return code that takes a list like `examples`, and may empty it. It is a `Program` if the graph can be linked."""
    kernels = CppKernels()
    deferred = patch.object(AsyncCompile, "cpp_pybinding", lambda _, types, source: kernels.add(types, source))
    is_on_cpu = all(example.is_cpu for example in examples)
    signature = _signature(graph)
    unwrapped = []

    def compile_inner(lowered: GraphModule, *arguments: Any, **keywords: Any) -> Any:
        has_same_signature = _signature(lowered) == signature
        code = compile_fx_inner(lowered, *arguments, **keywords)
        if has_same_signature:
            unwrapped.append(getattr(code, "current_callable", None))
        return code

    options = {
        "compile_threads": 1,  # for graphs this small, worker processes cost more than they save
        "size_asserts": False,
        "pattern_matcher": not is_on_cpu,  # it would undo cpu_substitutes.py
        "fallback_random": True,  # so that dropout draws what it would in eager code
        "cpp.threads": torch.get_num_threads(),  # set explicitly, so that it is part of the cache key
    }
    # Inductor uses its cache of generated code only where there is a ShapeEnv.
    cached = tracing(TracingContext(FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)))
    # The fusion of outer loops gains nothing at these sizes, and fails on some graphs that write in place.
    unfused = patch.object(CppScheduling, "can_fuse_vertical_outer_loop", lambda *_: False)
    # Inductor's cache key omits the processor. A loop written for 16 lanes but built for 8 would skip half its values.
    for_this_processor = torch.compiler.config.patch(cache_key_tag=build_target())  # type: ignore[attr-defined]
    with (
        torch.no_grad(),
        nullcontext() if is_on_cpu else _deterministic(),
        cached,
        for_this_processor,
        deferred,
        unfused,
        lowering_config.patch(enable_autograd_cache=False),  # a cache hit would skip compile_inner
    ):
        wrapped: Any = compile_fx(graph, examples, compile_inner, options, ignore_shape_env=True)
    # torch's wrappers take as long as a small network's forward pass. They are needed only where lowering merged
    # inputs or left a write for them to do. Both change the number of inputs or outputs.
    if len(unwrapped) != 1 or not unwrapped[0]:
        return lambda tensors: wrapped(*tensors)
    return (link(unwrapped[0], examples) if is_on_cpu else None) or unwrapped[0]


@contextmanager
def _deterministic() -> Iterator[None]:
    """Use deterministic algorithms. On a GPU, Inductor would pick kernels by timing them, and use atomic adds."""
    was_on = torch.are_deterministic_algorithms_enabled()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=warned_only)


def _signature(graph: GraphModule) -> tuple[int, int]:
    """Return the graph's numbers of inputs and outputs."""
    return len(graph.graph.find_nodes(op="placeholder")), len(graph.graph.output_node().args[0])  # type: ignore[arg-type]
