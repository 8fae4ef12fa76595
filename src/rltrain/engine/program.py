"""A graph as one function of machine code, which needs no compiler to load or to run."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rltrain.engine.torch_runtime import DATA_POINTER_VARIABLE, data_pointer_reader, empty_strided_cpu


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def span(self) -> int:
        """Bytes from the start of its first element to the end of its last."""
        last = sum((length - 1) * stride for length, stride in zip(self.shape, self.strides))
        return (last + 1) * self.dtype.itemsize if all(self.shape) else 0


class Program:
    """`library` is the path of a Python extension, whose function takes the inputs, a scratch space and the outputs."""

    def __init__(self, library: str, scratch_bytes: int, outputs: Sequence[Layout]) -> None:
        self.library = library
        self.outputs = outputs
        self.function = _load(library)
        self.scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device="cpu")
        self.allocators = [partial(empty_strided_cpu, *layout) for layout in outputs]

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        outputs = [allocate() for allocate in self.allocators]
        self.function(*inputs, self.scratch, *outputs)
        return outputs


def _load(library: str) -> Callable[..., None]:
    os.environ[DATA_POINTER_VARIABLE] = str(data_pointer_reader)
    spec: Any = spec_from_file_location("kernel", library)
    return module_from_spec(spec).kernel
