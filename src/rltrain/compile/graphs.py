"""Turns a function of tensors into machine code for one set of arguments."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rltrain.compile.cuda_graphs import CapturedGraph, Code
from rltrain.compile.fallbacks import torch_silenced
from rltrain.maths.trees import builder_of, collect_leaves, copy_into, with_leaves

log = logging.getLogger("rltrain")


class Graph(NamedTuple):
    run: Callable[[list[Tensor]], Any]  # takes the arguments' tensors, which must be contiguous
    repeat: Callable[[list[Tensor]], Any]  # the same, where only the last tensor differs from the previous call
    written_arguments: list[int]  # the indices of the tensors that it writes in place


class GraphBuilder:
    def __init__(self, captures: bool) -> None:
        self.captures = captures  # whether each graph is replayed as a CUDA graph
        self.count = 0
        self.is_building = False  # meanwhile, a compiled function that is called becomes part of the graph
        self.has_announced = False
        # Vectors whose slices are used as parameters. A graph takes the whole vector as one input.
        self.flat_vectors: list[Tensor] = []

    def build(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Graph:
        """Compile `function`, changing no tensor and drawing no random number, so that a resume stays exact."""
        # These use torch's private modules. Imported here, a failure only makes the function eager.
        from rltrain.compile.program import Program
        from rltrain.compile.program_cache import OpRecorder, find_program, store_program

        result = None

        def flat_function(*tensors: Tensor) -> list[Tensor]:
            nonlocal result
            self.is_building = True
            try:
                result = function(*with_leaves(arguments, tensors))
            finally:
                self.is_building = False
            return collect_leaves([result], [])

        # The examples are clones, so that a tensor that is passed twice counts as two inputs.
        examples = [leaf.clone(memory_format=torch.contiguous_format) for leaf in collect_leaves(arguments, [])]
        gpus = list({example.device for example in examples if example.is_cuda})
        is_on_cpu = all(example.is_cpu for example in examples)
        code: Code
        # The gradient mode is restored too, because a Dynamo graph that fails halfway would leave it on.
        with torch.random.fork_rng(devices=gpus), torch.set_grad_enabled(torch.is_grad_enabled()):
            recorder = OpRecorder(flat_function, examples, self.flat_vectors) if is_on_cpu else None
            if recorder and (cached := find_program(recorder)):
                code, closure, written = cached
            else:
                code, closure, written = self._generate(flat_function, examples)
                if recorder and isinstance(code, Program):
                    store_program(recorder, code, closure, written)
            if self.captures and (captured := self._capture(code, examples, closure, written)):
                code, closure = captured, []
        if isinstance(code, Program):
            code.bind(closure)
            closure = []
        build_result = builder_of(result)
        written_arguments = [index for index in written if index < len(examples)]
        self.count += 1

        def caller_of(function: Code) -> Callable[[list[Tensor]], Any]:
            return lambda tensors: build_result(iter(function(tensors + closure)))

        repeat = code.repeat if isinstance(code, CapturedGraph) else code
        return Graph(caller_of(code), caller_of(repeat), written_arguments)

    def _generate(
        self, function: Callable[..., list[Tensor]], examples: list[Tensor]
    ) -> tuple[Code, list[Tensor], list[int]]:
        """Return machine code, the closure that it takes after the arguments, and the indices of written inputs."""
        if not self.has_announced:
            self.has_announced = True
            log.info("Compiling. That can take a minute the first time that this network runs on this machine.")
        from rltrain.compile import inductor
        from rltrain.compile.tracing import trace, written_inputs

        def generate_and_try() -> Code:
            code = inductor.generate_code(deepcopy(graph), examples + closure)  # Inductor changes the graph
            with _restoring(examples + closure, written):  # some kernels are built only as they are first called
                code(examples + closure)
            return code

        with torch_silenced():
            graph, closure = trace(function, examples, self.flat_vectors)
            written = written_inputs(graph)
            return inductor.with_inductor(generate_and_try), closure, written

    def _capture(
        self, code: Code, examples: list[Tensor], closure: list[Tensor], written: list[int]
    ) -> CapturedGraph | None:
        if len({tensor.device for tensor in examples + closure}) > 1:
            return None  # a CUDA graph would freeze the value of a CPU tensor
        try:
            with _restoring(examples + closure, written):
                return CapturedGraph(code, examples, closure, written)
        except Exception as error:
            log.debug("Capturing failed.", exc_info=True)
            log.warning("Capturing a CUDA graph failed (%s; see train.log), so none is used.", type(error).__name__)
            self.captures = False
            return None


@contextmanager
def _restoring(inputs: Sequence[Tensor], written: list[int]) -> Iterator[None]:
    tensors = [inputs[index] for index in written]
    before = [tensor.clone() for tensor in tensors]
    try:
        yield
    finally:
        copy_into(tensors, before)
