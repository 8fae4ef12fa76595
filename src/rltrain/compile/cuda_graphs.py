"""Replays a compiled function as a CUDA graph, because launching kernels takes most of a small network's time.

A CUDA graph reads and writes fixed addresses. The closure's tensors stay where they are, and the arguments, which
include rltrain's own noise, are copied into static tensors. torch itself handles the generator that dropout uses.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Code = Callable[[list[Tensor]], Sequence[Tensor]]


class CapturedGraph:
    """A CUDA graph of `code`, which takes the arguments and then `closure`. `written` indexes the inputs it writes."""

    def __init__(self, code: Code, examples: list[Tensor], closure: list[Tensor], written: list[int]) -> None:
        self.inputs = [example.clone() for example in examples]
        self.closure = closure  # a CUDA graph does not keep its tensors alive
        self.replay, self.outputs = record(lambda: code(self.inputs + closure), examples[0].device)
        self.input_groups = _by_dtype(self.inputs, range(len(self.inputs)))
        self.written_groups = _by_dtype(self.inputs, [index for index in written if index < len(examples)])
        self.output_groups = _by_dtype(self.outputs, range(len(self.outputs)))

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        _copy(self.inputs, inputs, self.input_groups)
        return self._run(inputs)

    def repeat(self, inputs: list[Tensor]) -> list[Tensor]:
        """Replay where only the last input has changed since the previous call."""
        self.inputs[-1].copy_(inputs[-1])
        return self._run(inputs)

    def _run(self, inputs: list[Tensor]) -> list[Tensor]:
        self.replay()
        _copy(inputs, self.inputs, self.written_groups)
        outputs = list(map(torch.empty_like, self.outputs))  # the next replay overwrites self.outputs
        _copy(outputs, self.outputs, self.output_groups)
        return outputs


def _by_dtype(tensors: Sequence[Tensor], indices: Sequence[int]) -> list[list[int]]:
    """Group `indices` by their tensors' dtype, because tensors of one dtype can be copied in one launch."""
    groups: dict[torch.dtype, list[int]] = {}
    for index in indices:
        groups.setdefault(tensors[index].dtype, []).append(index)
    return list(groups.values())


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor], groups: list[list[int]]) -> None:
    for group in groups:
        torch._foreach_copy_([targets[index] for index in group], [sources[index] for index in group])


def record(
    function: Callable[[], Sequence[Tensor]], device: torch.device
) -> tuple[Callable[[], None], Sequence[Tensor]]:
    """Capture `function`. Return a function that replays it, and the tensors into which a replay writes its results."""
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    try:
        with torch.cuda.stream(stream):
            function()  # cuBLAS initialises itself on each new stream, which must happen before the capture
        # NCCL's watchdog calls CUDA from a thread of its own.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outputs = function()
    finally:
        torch.cuda.current_stream(device).wait_stream(stream)
    return graph.replay, outputs
