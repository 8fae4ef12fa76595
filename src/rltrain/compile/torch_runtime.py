"""The private parts of torch that finding and running cached code uses. These are quick to import."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "empty_strided_cpu"]

empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
