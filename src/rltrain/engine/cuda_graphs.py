"""Replays a compiled function as a CUDA graph: one launch in place of dozens, which is most of a small network's time.

A graph reads and writes fixed addresses. Held tensors stay where they are, and arguments are copied into static ones.
rltrain's own noise is such an argument. torch registers its default generator, which dropout uses, with every graph.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rltrain.maths.trees import copy_into

Kernel = Callable[[list[Tensor]], Sequence[Tensor]]


class CapturedGraph:
    """`kernel` takes tensors like `examples` and then `held`, and may change those of both that are `written`."""

    def __init__(self, kernel: Kernel, examples: list[Tensor], held: list[Tensor], written: list[Tensor]) -> None:
        self.inputs = [example.clone() for example in examples]
        self.held = held  # a graph does not keep alive what it reads
        changing = set(written)
        self.changed_inputs = [number for number, example in enumerate(examples) if example in changing]
        before = [tensor.clone() for tensor in written]
        try:
            self.replay, self.outputs = record(lambda: kernel(self.inputs + held), examples[0].device)
        finally:
            # So the first step is a replay like every other, and a resumed run rounds as an unbroken one does.
            copy_into(written, before)

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        copy_into(self.inputs, inputs)
        self.replay()
        for number in self.changed_inputs:
            inputs[number].copy_(self.inputs[number])
        return [output.clone() for output in self.outputs]  # the next replay overwrites them


def record(
    function: Callable[[], Sequence[Tensor]], device: torch.device
) -> tuple[Callable[[], None], Sequence[Tensor]]:
    """What repeats `function`, and the tensors that then hold its results. It runs once first, to load kernels."""
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    try:
        with torch.random.fork_rng(devices=[device]), torch.cuda.stream(stream):
            function()
        # NCCL's watchdog calls CUDA from a thread of its own.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outputs = function()
    finally:
        torch.cuda.current_stream(device).wait_stream(stream)
    return graph.replay, outputs
