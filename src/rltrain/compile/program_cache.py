"""Finds a program that was compiled before, without the seconds that tracing and importing Inductor take.

The function runs once eagerly, with its writes undone, and the hash of its operations is the cache key.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rltrain.compile.cache import cache_folder, cache_key, read_checked, write_checked
from rltrain.compile.libraries import Library
from rltrain.compile.program import Program, TensorLayout
from rltrain.compile.torch_runtime import TorchDispatchMode
from rltrain.runtime.spinning import ProductThreads


class OpRecorder(TorchDispatchMode):
    """Runs a function and hashes its operations into `key`. Slices of a flat vector count as that whole vector."""

    def __init__(self, function: Callable[..., Any], examples: list[Tensor], flat_vectors: list[Tensor]) -> None:
        super().__init__()
        self.flat_vectors = {storage_address(flat): flat for flat in flat_vectors}
        self.indices = {example: index for index, example in enumerate(examples)}
        self.closure: list[Tensor] = []  # the tensors that the function uses besides its arguments
        self.events: list[Any] = [torch.get_num_threads(), ProductThreads.count(), *map(TensorLayout.of, examples)]
        self.written: list[tuple[Tensor, Tensor]] = []
        try:
            with self:
                outputs = function(*examples)
            self.events.append(self._describe(outputs))
        finally:
            for tensor, before in reversed(self.written):
                tensor.copy_(before)
            self.indices = {}
            self.written = []
        self.key = cache_key(repr(self.events))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # returning True would import Dynamo, which is slow

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.events.append((str(operation), self._describe(args), list(kwargs), self._describe([*kwargs.values()])))
        self.written += [(tensor.detach(), tensor.clone()) for tensor in written_operands(operation, args, kwargs)]
        result = operation(*args, **kwargs)
        for tensor in _as_sequence(result):
            if isinstance(tensor, Tensor):
                self.indices.setdefault(tensor, len(self.indices))
        return result

    def _describe(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._describe(item) for item in value]
        if not isinstance(value, Tensor):
            return repr(value)
        if value not in self.indices:
            self.indices[value] = len(self.indices)
            self.closure.append(source := self.flat_vectors.get(storage_address(value), value))
            first_alias = list(map(storage_address, self.closure)).index(storage_address(value))
            self.events.append((first_alias, TensorLayout.of(source), TensorLayout.of(value), value.storage_offset()))
        return self.indices[value]


def written_operands(operation: Any, args: Any, kwargs: Any) -> list[Any]:
    """Return the tensors, or the graph nodes, that a call of `operation` writes in place."""
    parameters = operation._schema.arguments if hasattr(operation, "_schema") else []
    values = {parameter.name: value for parameter, value in zip(parameters, args)} | kwargs
    # Batch normalisation writes its running statistics without declaring that it does.
    names = [parameter.name for parameter in parameters if parameter.is_write] + ["running_mean", "running_var"]
    return [operand for name in names for operand in _as_sequence(values.get(name)) if operand is not None]


def find_program(recorder: OpRecorder) -> tuple[Program, list[Tensor], list[int]] | None:
    """Return the cached program, its closure and the indices of the inputs that it writes, or None on a miss."""
    if (data := read_checked(_entry_path(recorder))) is None:
        return None
    entry = json.loads(data)
    outputs = [
        TensorLayout(tuple(shape), tuple(strides), getattr(torch, kind)) for shape, strides, kind in entry["out"]
    ]
    try:
        program = Program(Library(entry["library"]), entry["scratch_bytes"], outputs)
    except OSError:  # any part of a cache may be deleted or damaged
        return None
    return program, [recorder.closure[index].detach() for index in entry["closure"]], entry["written"]


def store_program(recorder: OpRecorder, program: Program, closure: list[Tensor], written: list[int]) -> None:
    """Cache the program, unless its closure has a tensor that the function created, which a later run would lack."""
    indices = {_identity(tensor): index for index, tensor in enumerate(recorder.closure)}
    with suppress(KeyError, OSError):
        entry = {
            "library": program.library.key,
            "scratch_bytes": len(program.scratch),
            "out": [(shape, strides, str(dtype).removeprefix("torch.")) for shape, strides, dtype in program.outputs],
            "closure": [indices[_identity(tensor)] for tensor in closure],
            "written": written,
        }
        write_checked(_entry_path(recorder), json.dumps(entry).encode())


def _entry_path(recorder: OpRecorder) -> Path:
    return cache_folder() / "programs" / recorder.key


def _as_sequence(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _identity(tensor: Tensor) -> tuple[int, TensorLayout]:
    return tensor.data_ptr(), TensorLayout.of(tensor)
