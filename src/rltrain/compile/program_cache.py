"""Finds the program of a function that was compiled before, without the seconds that tracing and Inductor take.

The function is run once eagerly, with its writes undone, and the hash of its operations is the cache's key.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rltrain.compile.cache import cache_folder, cache_key, read_sealed, write_sealed
from rltrain.compile.libraries import Library
from rltrain.compile.program import Program, TensorLayout
from rltrain.compile.torch_runtime import TorchDispatchMode


class OpRecorder(TorchDispatchMode):
    """Slices of one of `flat_vectors` count as that one tensor, as they do in a trace."""

    def __init__(self, function: Callable[..., Any], examples: list[Tensor], flat_vectors: list[Tensor]) -> None:
        super().__init__()
        self.flat_vectors = {storage_address(flat): flat for flat in flat_vectors}
        self.numbers = {example: number for number, example in enumerate(examples)}
        self.held: list[Tensor] = []  # the tensors that it reached other than through its arguments
        self.events: list[Any] = [torch.get_num_threads(), *map(TensorLayout.of, examples)]
        self.written: list[tuple[Tensor, Tensor]] = []
        try:
            with self:
                outputs = function(*examples)
            self.events.append(self._describe(outputs))
        finally:
            for tensor, before in reversed(self.written):
                tensor.copy_(before)
            self.numbers = {}
            self.written = []
        self.key = cache_key(repr(self.events))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.events.append((str(operation), self._describe(args), list(kwargs), self._describe([*kwargs.values()])))
        self.written += [(tensor.detach(), tensor.clone()) for tensor in written_operands(operation, args, kwargs)]
        result = operation(*args, **kwargs)
        for tensor in _as_sequence(result):
            if isinstance(tensor, Tensor):
                self.numbers.setdefault(tensor, len(self.numbers))
        return result

    def _describe(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._describe(each) for each in value]
        if not isinstance(value, Tensor):
            return repr(value)
        if value not in self.numbers:
            self.numbers[value] = len(self.numbers)
            self.held.append(source := self.flat_vectors.get(storage_address(value), value))
            first_sharer = [storage_address(each) for each in self.held].index(storage_address(value))
            self.events.append((first_sharer, TensorLayout.of(source), TensorLayout.of(value), value.storage_offset()))
        return self.numbers[value]


def written_operands(operation: Any, args: Any, kwargs: Any) -> list[Any]:
    """Return the tensors, or the graph nodes, that a call of `operation` writes in place."""
    parameters = operation._schema.arguments if hasattr(operation, "_schema") else []
    values = {parameter.name: value for parameter, value in zip(parameters, args)} | kwargs
    # Batch normalisation writes its running statistics without declaring that it does.
    names = [parameter.name for parameter in parameters if parameter.is_write] + ["running_mean", "running_var"]
    return [operand for name in names for operand in _as_sequence(values.get(name)) if operand is not None]


def find_program(recorder: OpRecorder) -> tuple[Program, list[Tensor], list[int]] | None:
    """Return the program, and the held tensors that it takes after its arguments."""
    if (data := read_sealed(_entry_path(recorder))) is None:
        return None
    entry = json.loads(data)
    outputs = [
        TensorLayout(tuple(shape), tuple(strides), getattr(torch, kind)) for shape, strides, kind in entry["out"]
    ]
    try:
        program = Program(Library(entry["library"]), entry["scratch_bytes"], outputs)
    except OSError:  # any part of a cache may be deleted or damaged
        return None
    return program, [recorder.held[number].detach() for number in entry["held"]], entry["written"]


def store_program(recorder: OpRecorder, program: Program, held: list[Tensor], written: list[int]) -> None:
    """Store it, unless it holds a tensor that the function made itself, which no later recording could supply."""
    numbers = {_identity(tensor): number for number, tensor in enumerate(recorder.held)}
    with suppress(KeyError, OSError):
        entry = {
            "library": program.library.key,
            "scratch_bytes": len(program.scratch),
            "out": [(shape, strides, str(dtype).removeprefix("torch.")) for shape, strides, dtype in program.outputs],
            "held": [numbers[_identity(tensor)] for tensor in held],
            "written": written,
        }
        write_sealed(_entry_path(recorder), json.dumps(entry).encode())


def _entry_path(recorder: OpRecorder) -> Path:
    return cache_folder() / "programs" / recorder.key


def _as_sequence(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _identity(tensor: Tensor) -> tuple[int, TensorLayout]:
    return tensor.data_ptr(), TensorLayout.of(tensor)
