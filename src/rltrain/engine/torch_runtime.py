"""What rltrain takes from torch's private modules to find and run code that is compiled already.

Unlike `torch_internals.py`, it is quick to import.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["DATA_POINTER_VARIABLE", "TorchDispatchMode", "data_pointer_reader", "empty_strided_cpu"]

# Inductor's extensions find there the address of the function that gives a tensor's data.
DATA_POINTER_VARIABLE = "_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"
data_pointer_reader = torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr  # type: ignore[attr-defined]
empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
