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
    run: Callable[[list[Tensor]], Any]  # from the arguments' tensors, each contiguous, to the function's result
    changed_arguments: list[int]  # the numbers of those that it changes in place


class GraphBuilder:
    def __init__(self, captures: bool) -> None:
        """One that `captures` replays each graph as a CUDA graph."""
        self.captures = captures
        self.count = 0
        self.has_announced = False
        # Vectors whose slices are used as parameters. A graph takes the whole vector as one input.
        self.flat_vectors: list[Tensor] = []

    def build(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Graph:
        """Building changes no tensor and draws no random number, so that a resumed run equals an unbroken one."""
        # Imported here, where a failure only makes training eager.
        from rltrain.compile.program import Program
        from rltrain.compile.program_cache import OpRecorder, find_program, store_program

        result = None

        def flat_function(*tensors: Tensor) -> list[Tensor]:
            nonlocal result
            result = function(*with_leaves(arguments, tensors))
            return collect_leaves([result], [])

        # Clones keep equal inputs apart.
        examples = [leaf.clone(memory_format=torch.contiguous_format) for leaf in collect_leaves(arguments, [])]
        gpus = list({example.device for example in examples if example.is_cuda})
        is_on_cpu = all(example.is_cpu for example in examples)
        code: Code
        # A graph from Dynamo that fails halfway would leave gradients on.
        with torch.random.fork_rng(devices=gpus), torch.set_grad_enabled(torch.is_grad_enabled()):
            recorder = OpRecorder(flat_function, examples, self.flat_vectors) if is_on_cpu else None
            if recorder and (found := find_program(recorder)):
                code, held, written = found
            else:
                code, held, written = self._generate(flat_function, examples)
                if recorder and isinstance(code, Program):
                    store_program(recorder, code, held, written)
            written_arguments = [index for index in written if index < len(examples)]
            if self.captures and (captured := self._capture(code, examples, held, written)):
                code, held = captured, []
        if isinstance(code, Program):
            code.hold(held)
            held = []
        build_result = builder_of(result)
        self.count += 1
        return Graph(lambda tensors: build_result(iter(code(tensors + held))), written_arguments)

    def _generate(
        self, function: Callable[..., list[Tensor]], examples: list[Tensor]
    ) -> tuple[Code, list[Tensor], list[int]]:
        """Return machine code, the captured tensors that it takes after the arguments, and the inputs it writes."""
        if not self.has_announced:
            self.has_announced = True
            log.info("Compiling. The first time for this network on this machine, that can take a minute.")
        from rltrain.compile import inductor
        from rltrain.compile.tracing import trace, written_inputs

        def generate_and_try() -> Code:
            code = inductor.generate_code(deepcopy(graph), examples + held)  # Inductor changes the graph
            with _restoring(examples + held, written):  # some kernels are built only as they are first called
                code(examples + held)
            return code

        with torch_silenced():
            graph, held = trace(function, examples, self.flat_vectors)
            written = written_inputs(graph)
            return inductor.with_inductor(generate_and_try), held, written

    def _capture(
        self, code: Code, examples: list[Tensor], held: list[Tensor], written: list[int]
    ) -> CapturedGraph | None:
        if len({tensor.device for tensor in examples + held}) > 1:
            return None  # a CUDA graph would keep the first value of a tensor on the host
        try:
            with _restoring(examples + held, written):
                return CapturedGraph(code, examples, held, [index for index in written if index < len(examples)])
        except Exception as error:
            log.debug("Capturing failed.", exc_info=True)
            log.warning(
                "Capturing a CUDA graph failed (%s; see train.log), so training goes on without.", type(error).__name__
            )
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
