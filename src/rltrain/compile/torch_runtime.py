"""What rltrain takes from torch's private modules to find and run code that is compiled already.

Unlike `torch_internals.py`, it is quick to import.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "empty_strided_cpu"]

empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
