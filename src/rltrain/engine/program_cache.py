"""Finds the program of a function that was compiled before, without the seconds that tracing and Inductor take.

The function is rehearsed: run once, eagerly, with its writes undone. The operations that it ran name its program.
"""

import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rltrain.engine.program import Layout, Program
from rltrain.engine.torch_runtime import TorchDispatchMode
from rltrain.system.machine import processor_features, processor_name


class Rehearsal(TorchDispatchMode):
    """Slices of one of `flat_vectors` count as that one tensor, as they do in a trace."""

    def __init__(self, function: Callable[..., Any], examples: list[Tensor], flat_vectors: list[Tensor]) -> None:
        super().__init__()
        self.flat_vectors = {_address(flat): flat for flat in flat_vectors}
        self.numbers = {example: number for number, example in enumerate(examples)}
        self.held: list[Tensor] = []  # the tensors that it reached other than through its arguments
        self.events: list[Any] = [_surroundings(), torch.get_num_threads(), *map(Layout.of, examples)]
        self.written: list[tuple[Tensor, Tensor]] = []
        try:
            with self:
                outputs = function(*examples)
            self.events.append(self._describe(outputs))
        finally:
            for tensor, before in reversed(self.written):
                tensor.detach().copy_(before)
            self.numbers = {}
            self.written = []
        self.name = hashlib.sha256(repr(self.events).encode()).hexdigest()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.events.append((str(operation), self._describe(args), list(kwargs), self._describe([*kwargs.values()])))
        if may_write(operation):
            self.written += [(each, each.clone()) for each in _tensors([*args, *kwargs.values()])]
        result = operation(*args, **kwargs)
        for tensor in _tensors([result]):
            self.numbers.setdefault(tensor, len(self.numbers))
        return result

    def _describe(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._describe(each) for each in value]
        if not isinstance(value, Tensor):
            return repr(value)
        if value not in self.numbers:
            self.numbers[value] = len(self.numbers)
            self.held.append(source := self.flat_vectors.get(_address(value), value))
            first_sharer = [_address(each) for each in self.held].index(_address(value))
            self.events.append((first_sharer, Layout.of(source), Layout.of(value), value.storage_offset()))
        return self.numbers[value]


def may_write(operation: Any) -> bool:
    """Batch normalisation writes its running statistics without declaring it."""
    schema = getattr(operation, "_schema", None)
    return schema is not None and (schema.is_mutable or "batch_norm" in schema.name)


def find_program(folder: Path, rehearsal: Rehearsal) -> tuple[Program, list[Tensor]] | None:
    """And the held tensors that it takes after its arguments."""
    try:
        entry = json.loads((folder / f"{rehearsal.name}.json").read_text())
        outputs = [Layout(tuple(shape), tuple(strides), getattr(torch, kind)) for shape, strides, kind in entry["out"]]
        program = Program(entry["library"], entry["scratch_bytes"], outputs)
    except (OSError, ImportError, ValueError):  # any part of a cache may be deleted
        return None
    return program, [rehearsal.held[number].detach() for number in entry["held"]]


def store_program(folder: Path, rehearsal: Rehearsal, program: Program, held: list[Tensor]) -> None:
    """Unless it holds a tensor that the function made itself, which no later rehearsal could supply."""
    numbers = {_identity(tensor): number for number, tensor in enumerate(rehearsal.held)}
    with suppress(KeyError, OSError):
        entry = {
            "library": program.library,
            "scratch_bytes": len(program.scratch),
            "out": [(shape, strides, str(dtype).removeprefix("torch.")) for shape, strides, dtype in program.outputs],
            "held": [numbers[_identity(tensor)] for tensor in held],
        }
        folder.mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as draft:
            json.dump(entry, draft)
        os.replace(draft.name, folder / f"{rehearsal.name}.json")


@cache
def _surroundings() -> str:
    """All else that a program depends on: the processor, torch, Python, and how rltrain compiles."""
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.*")))
    return repr((build_target(), torch.__version__, torch._C.__file__, sys.version, hashlib.sha256(source).hexdigest()))


def build_target() -> str:
    """What machine code is built for and by. The nodes of a cluster may differ in that, and share one cache."""
    return repr((processor_name(), processor_features(), torch.backends.cpu.get_cpu_capability(), os.getenv("CXX")))


def _tensors(values: list[Any]) -> list[Tensor]:
    flat = [each for value in values for each in (value if isinstance(value, list | tuple) else [value])]
    return [each for each in flat if isinstance(each, Tensor)]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _identity(tensor: Tensor) -> tuple[int, Layout]:
    return tensor.data_ptr(), Layout.of(tensor)
