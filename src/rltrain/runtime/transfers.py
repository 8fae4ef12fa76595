"""Moves arrays between the host and a device, in as few copies as can be, and without making the host wait."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from rltrain.maths.trees import Tensors

HOST = torch.device("cpu")
ALIGNMENT = 256  # bytes, as of a tensor of its own on a GPU

Group = Mapping[str, np.ndarray | Tensor]


def to_device(arrays: Group, device: torch.device) -> Tensors:
    if device != HOST:
        return all_to_device([arrays], device)[0]
    return {name: torch.from_numpy(each) if type(each) is np.ndarray else each.cpu() for name, each in arrays.items()}  # type: ignore[union-attr]


def all_to_device(groups: Sequence[Group], device: torch.device) -> list[Tensors]:
    """Whatever is on the host goes in one copy."""
    if device == HOST:
        return [to_device(group, device) for group in groups]
    given = {id(each): each for group in groups for each in group.values()}
    tensors = {key: torch.from_numpy(each) if isinstance(each, np.ndarray) else each for key, each in given.items()}
    if on_host := {key: tensor for key, tensor in tensors.items() if tensor.is_cpu}:
        tensors |= dict(zip(on_host, _upload(list(on_host.values()), device)))
    return [{name: tensors[id(each)].to(device) for name, each in group.items()} for group in groups]


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """As `tensor.to(device)`."""
    return _upload([tensor], device)[0] if tensor.is_cpu and device != HOST else tensor.to(device)


def host_copy(tensor: Tensor) -> Tensor:
    """What it was uploaded from, which the host can read without waiting. Failing that, the tensor itself."""
    source, version = getattr(tensor, "uploaded_from", (tensor, None))
    return tensor if version is None or version != tensor._version else source


def _upload(sources: list[Tensor], device: torch.device) -> list[Tensor]:
    """torch gives a pinned block out again only once the device has read it, so the host need not wait for that."""
    starts = [0, *accumulate(-(-source.nbytes // ALIGNMENT) * ALIGNMENT for source in sources)]

    def pieces(block: Tensor) -> list[Tensor]:
        spans = zip(sources, starts)
        return [block[start : start + each.nbytes].view(each.dtype).view(each.shape) for each, start in spans]

    staged = torch.empty(starts[-1], dtype=torch.uint8, device=HOST, pin_memory=device.type == "cuda")
    for piece, source in zip(pieces(staged), sources):
        piece.copy_(source)
    # MPS would read the block after it has been freed.
    uploaded = pieces(staged.to(device, non_blocking=device.type != "mps"))
    if not torch.is_inference_mode_enabled():  # whose tensors do not count their changes
        for piece, source in zip(uploaded, sources):
            piece.uploaded_from = source, piece._version  # type: ignore[attr-defined]
    return uploaded
