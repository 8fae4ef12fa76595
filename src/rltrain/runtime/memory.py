"""Refuses what cannot fit in a device's memory, and recognises an allocation that has failed."""

import torch

from rltrain.errors import InputError
from rltrain.system.machine import allowed_memory

# This covers, in float32, the weight, two copies of its gradient, the optimiser's moments and a step's temporaries.
BYTES_PER_TRAINED_WEIGHT = 28
OUT_OF_MEMORY = (
    "this run needs more memory than it may use. "
    "Lower its largest size, such as network.hidden, algo.batch_size, algo.horizon or env.num_envs."
)


def check_memory(needed: float, what: str, remedy: str, device: torch.device) -> None:
    """Raise InputError if `needed` bytes are more than the device has."""
    if device.type == "cuda":
        limit, place = torch.cuda.mem_get_info(device)[1], "the GPU has"
    else:
        limit, place = allowed_memory(), "this process may use"
    if needed > limit:
        raise InputError(f"{what} needs {needed / 1e9:,.1f} GB, but {place} {limit / 1e9:,.1f} GB. {remedy}")


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether `error` is a failed allocation. Except on CUDA, only torch's message shows that."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    messages = ("can't allocate memory", "bad_alloc", "MPS backend out of memory")
    return type(error) is RuntimeError and any(text in str(error) for text in messages)
