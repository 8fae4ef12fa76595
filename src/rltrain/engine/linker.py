"""Joins the CPU kernels that Inductor generated for a graph into one C++ function.

Inductor builds each kernel alone, and calls them from Python code that allocates every buffer anew. For small networks
that takes as long as the arithmetic. Here that Python code is run once, on stand-ins for tensors, and what it calls is
written down.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rltrain.engine.program import Layout

ALIGNMENT = 64
KERNEL_HEAD = 'extern "C"  void  kernel('
INCLUDE = "#include <torch/csrc/inductor/cpp_prefix.h>"
PRELUDE = f"""{INCLUDE}
#include <cstring>
extern "C" void sgemm_(const char*, const char*, const int*, const int*, const int*, const float*,
                       const float*, const int*, const float*, const int*, const float*, float*, const int*);
static void multiply(char turn_a, char turn_b, int m, int n, int k,
                     const float* a, int lda, const float* b, int ldb, float* c, int ldc) {{
    const float one = 1, zero = 0;
    sgemm_(&turn_a, &turn_b, &m, &n, &k, &one, a, &lda, b, &ldb, &zero, c, &ldc);
}}
"""


class Kernel:
    """One of Inductor's, which is built only if it comes to be called alone."""

    def __init__(self, types: list[str], source: str, build: Callable[[list[str], str], Callable[..., None]]) -> None:
        self.types = types
        self.source = source
        self.build = cache(lambda: build(types, source))

    def __call__(self, *tensors: Tensor) -> None:
        self.build()(*tensors)


class Linked(NamedTuple):
    """The function takes the graph's inputs, a scratch space, and room for each output."""

    types: list[str]
    source: str
    scratch_bytes: int
    outputs: list[Layout]


class _CannotLinkError(Exception):
    pass


@dataclass(eq=False)
class _Memory:
    name: str  # of the function's argument that it lies in
    size: int = 0  # in bytes, where that is the scratch space
    start: int = 0
    uses: list[int] = field(default_factory=list)  # the numbers of the statements


@dataclass(frozen=True)
class _StandIn:
    memory: _Memory
    layout: Layout
    offset: int = 0  # in elements

    def address(self) -> str:
        return f"({self.memory.name} + {self.memory.start + self.offset * self.layout.dtype.itemsize})"


def link(call: Callable[..., Any], examples: Sequence[Tensor]) -> Linked | None:
    """None if Inductor's `call` does more than run its kernels and multiply matrices, as for a convolution."""
    script = _Script()
    inputs = [_StandIn(_Memory(f"input{number}"), Layout.of(each)) for number, each in enumerate(examples)]
    try:
        outputs = script.perform(call, inputs)
    except (_CannotLinkError, NameError, AttributeError, TypeError):  # a stand-in or a name lacks what was asked of it
        return None
    for number, output in enumerate(outputs):
        script.write(f"std::memcpy(output{number}, {{}}, {output.layout.span()});", output)
    scratch_bytes = _place(script.buffers)
    names = [*(each.memory.name for each in inputs), "scratch", *(f"output{n}" for n in range(len(outputs)))]
    body = "\n".join(text.format(*map(_StandIn.address, operands)) for text, operands in script.statements)
    function = f"{KERNEL_HEAD}{', '.join(f'char* {name}' for name in names)}) {{\n{body}\n}}\n"
    source = "".join([PRELUDE, *script.definitions, function])
    return Linked(["char*"] * len(names), source, scratch_bytes, [output.layout for output in outputs])


class _Script:
    """What Inductor's Python code does, as C++ statements."""

    def __init__(self) -> None:
        self.definitions: list[str] = []
        self.statements: list[tuple[str, tuple[_StandIn, ...]]] = []  # with {} for each operand's address
        self.buffers: list[_Memory] = []

    def perform(self, call: Any, inputs: list[_StandIn]) -> list[_StandIn]:
        dtypes = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
        kernels = {name: self._define(name, each) for name, each in call.__globals__.items() if isinstance(each, Kernel)}
        known = {
            "torch": SimpleNamespace(**dtypes),
            "empty_strided_cpu": self._allocate,
            "reinterpret_tensor": _reinterpret,
            "extern_kernels": SimpleNamespace(mm=self._multiply, bmm=self._multiply),
        }
        function: Any = FunctionType(call.__code__, known | kernels)
        outputs = (MethodType(function, self) if isinstance(call, MethodType) else function)(list(inputs))
        if not all(isinstance(output, _StandIn) for output in outputs):
            raise _CannotLinkError
        return list(outputs)

    def write(self, text: str, *operands: _StandIn) -> None:
        for operand in operands:
            operand.memory.uses.append(len(self.statements))
        self.statements.append((text, operands))

    def _define(self, name: str, kernel: Kernel) -> Callable[..., None]:
        if kernel.source.count(KERNEL_HEAD) != 1:
            raise _CannotLinkError
        head = f"static __attribute__((noinline)) void {name}("
        self.definitions.append(kernel.source.replace(INCLUDE, "").replace(KERNEL_HEAD, head))
        arguments = ", ".join(f"({each}){{}}" for each in kernel.types)
        return lambda *operands: self.write(f"{name}({arguments});", *operands)

    def _allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> _StandIn:
        layout = Layout(shape, strides, dtype)
        self.buffers.append(_Memory("scratch", math.ceil(layout.span() / ALIGNMENT) * ALIGNMENT))
        return _StandIn(self.buffers[-1], layout)

    def _multiply(self, left: _StandIn, right: _StandIn, out: _StandIn) -> None:
        """BLAS reads by columns, so it is asked for outᵀ = rightᵀ leftᵀ."""
        *batch, rows, inner = left.layout.shape
        columns = right.layout.shape[-1]
        operands = right, left, out
        turns, leads = zip(*(_as_blas_matrix(each.layout) for each in operands))
        if turns[2] != "N" or out.layout.dtype != torch.float32 or not _has_blas():
            raise _CannotLinkError
        steps = [each.layout.strides[0] if batch else 0 for each in operands]
        matrices = ", ".join(f"(float*){{}} + i * {step}L, {lead}" for step, lead in zip(steps, leads))
        count = math.prod(batch)
        threads = torch.get_num_threads()
        # A thread for each of twin critics does better than all threads on each in turn.
        spread = f"#pragma omp parallel for num_threads({threads})\n" if threads > 1 and count % threads == 0 else ""
        product = f"multiply('{turns[0]}', '{turns[1]}', {columns}, {rows}, {inner}, {matrices});"
        self.write(f"{spread}for (int i = 0; i < {count}; i++) {product}", *operands)


def _reinterpret(base: _StandIn, shape: tuple[int, ...], strides: tuple[int, ...], offset: int = 0) -> _StandIn:
    return _StandIn(base.memory, Layout(shape, strides, base.layout.dtype), base.offset + offset)


def _as_blas_matrix(layout: Layout) -> tuple[str, int]:
    """Whether its rows ("N") or its columns ("T") are contiguous, and how far apart they lie."""
    rows, columns = layout.shape[-2:]
    down, across = layout.strides[-2:]
    for turn, count, apart, length, along in (("N", rows, down, columns, across), ("T", columns, across, rows, down)):
        if count and length and (length == 1 or along == 1) and (count == 1 or apart >= length):
            return turn, length if count == 1 else apart
    raise _CannotLinkError


@cache
def _has_blas() -> bool:
    """Whether this build of torch lets other code call its matrix product."""
    return hasattr(ctypes.CDLL(torch._C.__file__), "sgemm_")


def _place(buffers: list[_Memory]) -> int:
    """Each goes in the first gap that is free for as long as it is used. Returns the bytes needed."""
    placed: list[_Memory] = []
    for buffer in sorted((each for each in buffers if each.uses), key=lambda each: each.uses[0]):
        for other in sorted(placed, key=lambda each: each.start):
            if other.uses[-1] >= buffer.uses[0] and other.start < buffer.start + buffer.size:
                buffer.start = max(buffer.start, other.start + other.size)
        placed.append(buffer)
    return max((each.start + each.size for each in placed), default=0)
