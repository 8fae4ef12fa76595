"""Replays a compiled function as a CUDA graph: one launch in place of dozens, which is most of a small network's time.

A graph reads and writes fixed addresses. Held tensors stay where they are, and arguments are copied into static ones.
rltrain's own noise is such an argument. torch registers its default generator, which dropout uses, with every graph.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Code = Callable[[list[Tensor]], Sequence[Tensor]]


class CapturedGraph:
    """`code` takes tensors like `examples` and then `held`. `changed` numbers the arguments that it changes."""

    def __init__(self, code: Code, examples: list[Tensor], held: list[Tensor], changed: list[int]) -> None:
        self.inputs = [example.clone() for example in examples]
        self.held = held  # a graph does not keep alive what it reads
        self.replay, self.outputs = record(lambda: code(self.inputs + held), examples[0].device)
        self.input_groups = _by_dtype(self.inputs, range(len(self.inputs)))
        self.changed_groups = _by_dtype(self.inputs, changed)
        self.output_groups = _by_dtype(self.outputs, range(len(self.outputs)))

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        _copy(self.inputs, inputs, self.input_groups)
        self.replay()
        _copy(inputs, self.inputs, self.changed_groups)
        outputs = list(map(torch.empty_like, self.outputs))  # the next replay overwrites the graph's own
        _copy(outputs, self.outputs, self.output_groups)
        return outputs


def _by_dtype(tensors: Sequence[Tensor], numbers: Sequence[int]) -> list[list[int]]:
    """Group the `numbers` of some tensors, because tensors of one dtype can be copied in one launch."""
    groups: dict[torch.dtype, list[int]] = {}
    for number in numbers:
        groups.setdefault(tensors[number].dtype, []).append(number)
    return list(groups.values())


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor], groups: list[list[int]]) -> None:
    for group in groups:
        torch._foreach_copy_([targets[number] for number in group], [sources[number] for number in group])


def record(
    function: Callable[[], Sequence[Tensor]], device: torch.device
) -> tuple[Callable[[], None], Sequence[Tensor]]:
    """Return what repeats `function`, and the tensors that then hold its results."""
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    try:
        with torch.cuda.stream(stream):
            function()  # cuBLAS sets itself up for each new stream, which a capture cannot include
        # NCCL's watchdog calls CUDA from a thread of its own.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outputs = function()
    finally:
        torch.cuda.current_stream(device).wait_stream(stream)
    return graph.replay, outputs
