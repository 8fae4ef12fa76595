"""Joins the CPU kernels that Inductor generated for a graph into one C++ function.

Inductor builds each kernel alone, and calls them from Python code that allocates every buffer anew. For small networks
that takes as long as the arithmetic. Here that Python code is run once, on stand-ins for tensors, and what it calls is
written down.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from rltrain.compile.kernels import CppKernel
from rltrain.compile.libraries import Library, exported
from rltrain.compile.program import ENTRY, Program, TensorLayout

ALIGNMENT = 64
PRODUCT = Path(__file__).with_name("matrix_product.h")
# Where matrix_product.h is known to do as well as torch's BLAS.
CAPABILITIES = ("AVX2", "AVX512")
# Multiply-adds. A smaller product is over before a second thread would have joined it.
WORK_FOR_THREADS = 500_000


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
    layout: TensorLayout
    offset: int = 0  # in elements

    def address(self) -> str:
        return f"({self.memory.name} + {self.memory.start + self.offset * self.layout.dtype.itemsize})"


def link(call: Callable[..., Any], examples: Sequence[Tensor]) -> Program | None:
    """None if Inductor's `call` does more than run its kernels and multiply matrices, as for a convolution."""
    script = _Script()
    inputs = [_StandIn(_Memory(f"input{number}"), TensorLayout.of(each)) for number, each in enumerate(examples)]
    try:
        outputs = script.perform(call, inputs)
    except (_CannotLinkError, NameError, AttributeError, TypeError):  # a stand-in or a name lacks what was asked of it
        return None
    for number, output in enumerate(outputs):
        script.write(f"std::memcpy(output{number}, {{}}, {output.layout.span()});", output)
    scratch_bytes = _place(script.buffers)
    names = [*(f"output{n}" for n in range(len(outputs))), *(each.memory.name for each in inputs), "scratch"]
    lines = [f"char* {name} = address[{number}];" for number, name in enumerate(names)]
    lines += [text.format(*map(_StandIn.address, operands)) for text, operands in script.statements]
    library = Library.built_from([PRODUCT.read_text("utf-8"), *script.definitions, exported(ENTRY, "\n".join(lines))])
    return Program(library, scratch_bytes, [output.layout for output in outputs])


class _Script:
    """What Inductor's Python code does, as C++ statements."""

    def __init__(self) -> None:
        self.definitions: list[str] = []
        self.statements: list[tuple[str, tuple[_StandIn, ...]]] = []  # with {} for each operand's address
        self.buffers: list[_Memory] = []

    def perform(self, call: Any, inputs: list[_StandIn]) -> list[_StandIn]:
        dtypes = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
        names = call.__globals__
        kernels = {name: self._define(each) for name, each in names.items() if isinstance(each, CppKernel)}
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

    def _define(self, kernel: CppKernel) -> Callable[..., None]:
        self.definitions.append(kernel.definition)
        return lambda *operands: self.write(kernel.statement(["{}"] * len(operands)), *operands)

    def _allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> _StandIn:
        layout = TensorLayout(shape, strides, dtype)
        self.buffers.append(_Memory("scratch", math.ceil(layout.span() / ALIGNMENT) * ALIGNMENT))
        return _StandIn(self.buffers[-1], layout)

    def _multiply(self, left: _StandIn, right: _StandIn, out: _StandIn) -> None:
        if out.layout.dtype != torch.float32 or torch.backends.cpu.get_cpu_capability() not in CAPABILITIES:
            raise _CannotLinkError
        *batch, rows, inner = left.layout.shape
        columns = right.layout.shape[-1]
        sizes = math.prod(batch), rows, inner, columns
        if not all(sizes) or (columns > 1 and out.layout.strides[-1] != 1):
            raise _CannotLinkError
        threads = torch.get_num_threads() if math.prod(sizes) >= WORK_FOR_THREADS else 1
        constants = ", ".join([*map(str, (threads, *sizes)), *map(_strides, (left, right, out))])
        self.write(f"product::multiply<{constants}>((float*){{}}, (float*){{}}, (float*){{}});", left, right, out)


def _reinterpret(base: _StandIn, shape: tuple[int, ...], strides: tuple[int, ...], offset: int = 0) -> _StandIn:
    return _StandIn(base.memory, TensorLayout(shape, strides, base.layout.dtype), base.offset + offset)


def _strides(matrices: _StandIn) -> str:
    *batch, down, across = matrices.layout.strides
    return f"product::Strides<{down}, {across}, {sum(batch)}>"


def _place(buffers: list[_Memory]) -> int:
    """Each goes in the first gap that is free for as long as it is used. Returns the bytes needed."""
    placed: list[_Memory] = []
    for buffer in sorted((each for each in buffers if each.uses), key=lambda each: each.uses[0]):
        for other in sorted(placed, key=lambda each: each.start):
            if other.uses[-1] >= buffer.uses[0] and other.start < buffer.start + buffer.size:
                buffer.start = max(buffer.start, other.start + other.size)
        placed.append(buffer)
    return max((each.start + each.size for each in placed), default=0)
