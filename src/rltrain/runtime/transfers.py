"""Moves arrays between the host and a device, in as few copies as possible, and without making the host wait."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from rltrain.maths.trees import Tensors

HOST = torch.device("cpu")
ALIGNMENT = 256  # bytes, the same as for a separately allocated GPU tensor

Group = Mapping[str, np.ndarray | Tensor]


def to_device(arrays: Group, device: torch.device) -> Tensors:
    if device != HOST:
        return all_to_device([arrays], device)[0]
    return {name: torch.from_numpy(data) if type(data) is np.ndarray else data.cpu() for name, data in arrays.items()}  # type: ignore[union-attr]


def all_to_device(groups: Sequence[Group], device: torch.device) -> list[Tensors]:
    """Move several groups of arrays to the device. All that are on the host go in one copy."""
    if device == HOST:
        return [to_device(group, device) for group in groups]
    arrays = {id(array): array for group in groups for array in group.values()}
    tensors = {key: torch.from_numpy(data) if isinstance(data, np.ndarray) else data for key, data in arrays.items()}
    if on_host := {key: tensor for key, tensor in tensors.items() if tensor.is_cpu}:
        tensors |= dict(zip(on_host, _upload(list(on_host.values()), device)))
    return [{name: tensors[id(array)].to(device) for name, array in group.items()} for group in groups]


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor.to(device)`, without making the host wait."""
    return _upload([tensor], device)[0] if tensor.is_cpu and device != HOST else tensor.to(device)


def host_copy(tensor: Tensor) -> Tensor:
    """Return the CPU tensor that `tensor` was uploaded from. If there is none, or it is outdated, return `tensor`."""
    source, version = getattr(tensor, "uploaded_from", (tensor, None))
    return tensor if version is None or version != tensor._version else source


def with_host_copy(tensor: Tensor, source: Tensor) -> Tensor:
    """Record that the CPU tensor `source` has the same values as `tensor`, and return `tensor`."""
    if not torch.is_inference_mode_enabled():  # inference tensors have no version counter
        tensor.uploaded_from = source, tensor._version  # type: ignore[attr-defined]
    return tensor


def _upload(sources: list[Tensor], device: torch.device) -> list[Tensor]:
    """Upload tensors in one pinned block. torch reuses a block only after the device has read it, so nothing waits."""
    starts = [0, *accumulate(-(-source.nbytes // ALIGNMENT) * ALIGNMENT for source in sources)]

    def pieces(block: Tensor) -> list[Tensor]:
        spans = zip(sources, starts)
        return [block[start : start + source.nbytes].view(source.dtype).view(source.shape) for source, start in spans]

    staged = torch.empty(starts[-1], dtype=torch.uint8, device=HOST, pin_memory=device.type == "cuda")
    for piece, source in zip(pieces(staged), sources):
        piece.copy_(source)
    # MPS would read the block after it has been freed.
    uploaded = pieces(staged.to(device, non_blocking=device.type != "mps"))
    return list(map(with_host_copy, uploaded, sources))
