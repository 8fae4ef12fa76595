"""A linked graph: one function of machine code, which loads and runs without the compiler."""

import struct
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rltrain.compile.libraries import Library
from rltrain.compile.torch_runtime import empty_strided_cpu
from rltrain.runtime.spinning import ProductThreads

ENTRY = "run"


class TensorLayout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorLayout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def span(self) -> int:
        """Return the number of bytes from the start of the first element to the end of the last."""
        last = sum((length - 1) * stride for length, stride in zip(self.shape, self.strides))
        return (last + 1) * self.dtype.itemsize if all(self.shape) else 0


class Program:
    """Calls a library's function with the addresses of the outputs, the inputs, a scratch space and a flag."""

    def __init__(self, library: Library, scratch_bytes: int, outputs: Sequence[TensorLayout]) -> None:
        self.library = library
        self.outputs = outputs
        self.function = library.function(ENTRY)
        self.scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device="cpu")
        self.allocators = [partial(empty_strided_cpu, *layout) for layout in outputs]
        self.bound_addresses = addresses_of([self.scratch, ProductThreads.in_parallel])
        self.closure: list[Tensor] = []

    def bind(self, tensors: list[Tensor]) -> None:
        """Fix the last inputs, so that their addresses are not looked up on every call."""
        self.closure = tensors
        self.bound_addresses = addresses_of([*tensors, self.scratch, ProductThreads.in_parallel])

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        outputs = [allocate() for allocate in self.allocators]
        self.function(addresses_of(outputs + inputs) + self.bound_addresses)
        return outputs


def addresses_of(tensors: Sequence[Tensor]) -> bytes:
    return struct.pack(f"{len(tensors)}P", *map(Tensor.data_ptr, tensors))
