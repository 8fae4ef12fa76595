"""Joins the CPU kernels that Inductor generated for a graph into one C++ function.

Inductor builds each kernel separately, and calls them from Python code that allocates every buffer on every call. For
small networks that takes as long as the arithmetic. The linker runs that Python code once, on symbolic tensors, and
records its calls as C++ statements.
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
from rltrain.runtime.spinning import ProductThreads

ALIGNMENT = 64
PRODUCT = Path(__file__).with_name("matrix_product.h")
# On these instruction sets, matrix_product.h is known to be as fast as torch's BLAS.
CAPABILITIES = ("AVX2", "AVX512")
# A product with fewer multiply-adds than this ends before a second thread could join it.
WORK_FOR_THREADS = 500_000


class _CannotLinkError(Exception):
    pass


@dataclass(eq=False)
class _Memory:
    name: str  # the argument of the C++ function that contains it
    size: int = 0  # in bytes; set only for buffers in the scratch space
    start: int = 0
    uses: list[int] = field(default_factory=list)  # the indices of the statements that use it


@dataclass(frozen=True)
class _Symbolic:
    memory: _Memory
    layout: TensorLayout
    offset: int = 0  # in elements

    def address(self) -> str:
        return f"({self.memory.name} + {self.memory.start + self.offset * self.layout.dtype.itemsize})"


def link(call: Callable[..., Any], examples: Sequence[Tensor]) -> Program | None:
    """Return Inductor's `call` as a `Program`, or None if it needs more than kernels and matrix products."""
    recorder = _CallRecorder()
    inputs = [_Symbolic(_Memory(f"input{index}"), TensorLayout.of(tensor)) for index, tensor in enumerate(examples)]
    try:
        outputs = recorder.record(call, inputs)
    # The code used something that is not imitated here.
    except (_CannotLinkError, NameError, AttributeError, TypeError):
        return None
    for index, output in enumerate(outputs):
        recorder.write(f"std::memcpy(output{index}, {{}}, {output.layout.span()});", output)
    scratch_bytes = _assign_offsets(recorder.buffers)
    names = [f"output{index}" for index in range(len(outputs))]
    names += [*(tensor.memory.name for tensor in inputs), "scratch", "in_parallel"]
    lines = [f"char* {name} = address[{index}];" for index, name in enumerate(names)]
    lines += [text.format(*map(_Symbolic.address, operands)) for text, operands in recorder.statements]
    library = Library.built_from([PRODUCT.read_text("utf-8"), *recorder.definitions, exported(ENTRY, "\n".join(lines))])
    return Program(library, scratch_bytes, [output.layout for output in outputs])


class _CallRecorder:
    """Records the calls of Inductor's Python code as C++ statements."""

    def __init__(self) -> None:
        self.definitions: list[str] = []
        self.statements: list[tuple[str, tuple[_Symbolic, ...]]] = []  # with {} for each operand's address
        self.buffers: list[_Memory] = []

    def record(self, call: Any, inputs: list[_Symbolic]) -> list[_Symbolic]:
        dtypes = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
        names = call.__globals__
        kernels = {name: self._define(value) for name, value in names.items() if isinstance(value, CppKernel)}
        imitations = {
            "torch": SimpleNamespace(**dtypes),
            "empty_strided_cpu": self._allocate,
            "reinterpret_tensor": _reinterpret,
            "extern_kernels": SimpleNamespace(mm=self._multiply, bmm=self._multiply),
        }
        function: Any = FunctionType(call.__code__, imitations | kernels)
        outputs = (MethodType(function, self) if isinstance(call, MethodType) else function)(list(inputs))
        if not all(isinstance(output, _Symbolic) for output in outputs):
            raise _CannotLinkError
        return list(outputs)

    def write(self, text: str, *operands: _Symbolic) -> None:
        for operand in operands:
            operand.memory.uses.append(len(self.statements))
        self.statements.append((text, operands))

    def _define(self, kernel: CppKernel) -> Callable[..., None]:
        self.definitions.append(kernel.definition)
        return lambda *operands: self.write(kernel.statement(["{}"] * len(operands)), *operands)

    def _allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> _Symbolic:
        layout = TensorLayout(shape, strides, dtype)
        self.buffers.append(_Memory("scratch", math.ceil(layout.span() / ALIGNMENT) * ALIGNMENT))
        return _Symbolic(self.buffers[-1], layout)

    def _multiply(self, left: _Symbolic, right: _Symbolic, out: _Symbolic) -> None:
        *batch, rows, inner = left.layout.shape
        columns = right.layout.shape[-1]
        sizes = math.prod(batch), rows, inner, columns
        if not all(sizes) or (columns > 1 and out.layout.strides[-1] != 1):
            raise _CannotLinkError
        if out.layout.dtype == torch.bfloat16:
            constants = ", ".join([*map(str, sizes), *map(_strides, (left, right, out))])
            return self.write(f"product::multiply_bfloat16<{constants}>({{}}, {{}}, {{}});", left, right, out)
        if out.layout.dtype != torch.float32 or torch.backends.cpu.get_cpu_capability() not in CAPABILITIES:
            raise _CannotLinkError
        threads = ProductThreads.count() if math.prod(sizes) >= WORK_FOR_THREADS else 1
        constants = ", ".join([*map(str, (threads, *sizes)), *map(_strides, (left, right, out))])
        arguments = "(float*){}, (float*){}, (float*){}, *in_parallel"
        return self.write(f"product::multiply<{constants}>({arguments});", left, right, out)


def _reinterpret(base: _Symbolic, shape: tuple[int, ...], strides: tuple[int, ...], offset: int = 0) -> _Symbolic:
    return _Symbolic(base.memory, TensorLayout(shape, strides, base.layout.dtype), base.offset + offset)


def _strides(matrices: _Symbolic) -> str:
    *batch, down, across = matrices.layout.strides
    return f"product::Strides<{down}, {across}, {sum(batch)}>"


def _assign_offsets(buffers: list[_Memory]) -> int:
    """Put each buffer in the first gap of the scratch space that is free while it is used. Return the total bytes."""
    placed: list[_Memory] = []
    for buffer in sorted((memory for memory in buffers if memory.uses), key=lambda memory: memory.uses[0]):
        for other in sorted(placed, key=lambda memory: memory.start):
            if other.uses[-1] >= buffer.uses[0] and other.start < buffer.start + buffer.size:
                buffer.start = max(buffer.start, other.start + other.size)
        placed.append(buffer)
    return max((memory.start + memory.size for memory in placed), default=0)
