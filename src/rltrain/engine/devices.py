"""Chooses the device, and moves arrays to it."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from rltrain.errors import InputError
from rltrain.maths.trees import Tensors


def choose_device(name: str, local_rank: int = 0) -> torch.device:
    gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "auto":
        name = "cuda" if gpus else "cpu"
    try:
        device = torch.device(f"cuda:{local_rank}" if name == "cuda" else name)
    except RuntimeError:
        raise InputError(f"device={name} is not allowed: it should be auto, cpu, cuda, cuda:N or mps.") from None
    if (device.type == "cuda" and device.index >= gpus) or (name == "mps" and not torch.backends.mps.is_available()):
        raise InputError(f"device={name} is missing: torch {torch.__version__} sees {gpus} CUDA GPUs. Use device=cpu.")
    return device


def to_device(arrays: Mapping[str, np.ndarray | Tensor], device: torch.device) -> Tensors:
    tensors = {name: torch.from_numpy(each) if isinstance(each, np.ndarray) else each for name, each in arrays.items()}
    return {name: tensor if tensor.device == device else tensor.to(device) for name, tensor in tensors.items()}
