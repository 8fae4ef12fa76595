"""A second device for machines that have none. It computes real values on the CPU, and keeps CUDA's rules:

- An operation refuses tensors from both sides, except a host scalar, a host index, or a copy.
- NumPy cannot read a tensor that is on the device.
- The device has a random stream of its own.
- cuDNN's LSTM has no backward pass in eval mode.
- It has no float64, as MPS has none.

It counts copies, and whatever would make the host wait. It has none of a GPU's kernels, and cannot compile.

A backend cannot be taken out of torch again, so `simulate` does everything in one other process.
"""

import multiprocessing
import os
from collections import Counter
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten

NAME = "simulated"
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# Their result, or its shape, is a value that the host must wait for.
READS = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten._unique2, aten.bincount}

_waits = Counter()
_generator = torch.Generator()


def simulate(function, *arguments):
    """The result of `function(*arguments)` in a process where every run and policy is on the simulated device."""
    try:
        return _process().submit(_call, function, arguments, os.getcwd(), dict(os.environ)).result()
    except BrokenProcessPool as error:
        _process.cache_clear()
        error.add_note("On a backend written in Python, any error within a backward pass makes torch abort.")
        raise


def device():
    return torch.device(NAME, 0)


@contextmanager
def counting():
    """Gives a dict that, after the block, holds its `uploads`, `downloads` and `reads`, where there were any.

    The host waits for all but the uploads. One that blocks counts as a read too.
    """
    before, found = _waits.copy(), {}
    yield found
    found.update(_waits - before)


@cache
def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), initializer=_install)


def _install():
    _setup_privateuseone_for_python_backend(NAME)
    torch.get_device_module(NAME).synchronize = lambda: None
    torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor(..., device=...) is then a copy that we see
    torch.autograd.set_multithreading_enabled(False)
    torch.set_num_threads(1)
    torch._VF.lstm = partial(_cudnn_lstm, torch._VF.lstm)


def _call(function, arguments, folder, variables):
    os.chdir(folder)
    os.environ.update(variables)
    with (
        _EveryOperation(),
        patch("rltrain.setup.plan.choose_device", lambda *_: device()),
        patch("rltrain.policies.trained.choose_device", lambda *_: device()),
        patch("rltrain.runtime.randomness.device_generator", _device_generator),
    ):
        return function(*arguments)


def _device_generator(device):
    """It gives the CPU's stream, so that results can be compared."""
    return torch.Generator() if device.type == NAME else None


class DeviceTensor(Tensor):
    """Says that it is on the device, and keeps its `contents` in a CPU tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, contents):
        if contents.dtype == torch.float64:
            raise TypeError("Cannot convert a tensor to float64, which this device does not support.")
        layout = contents.shape, contents.stride(), contents.storage_offset()
        self = Tensor._make_wrapper_subclass(cls, *layout, dtype=contents.dtype, device=device())
        self.contents = contents
        return self

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch._C.TensorBase.data.__set__(self, other)
        self.contents = other.contents

    def __repr__(self):
        return f"DeviceTensor({self.contents})"

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy.")
        return self.detach().cpu().numpy()


class _EveryOperation(TorchDispatchMode):
    """Also sees those that make a tensor from nothing."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})


def _is_on_device(value):
    return isinstance(value, DeviceTensor)


def _dispatch(operation, args, kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    reads_device = any(map(_is_on_device, tensors))
    target = kwargs.get("device")
    writes_device = reads_device if target is None else target.type == NAME
    if not reads_device and not writes_device:
        return operation(*args, **kwargs)

    if operation is aten.copy_.default:
        _count_copy(args[1], _is_on_device(args[0]))
    elif operation is aten._to_copy.default:
        _count_copy(args[0], writes_device, kwargs.get("non_blocking"))
    elif operation.overloadpacket in INDEXING and _is_on_device(args[0]):
        _count_indexing(*args[1:3])
    elif reads_device and target is None:
        _refuse_host_tensors(operation, tensors)
    if operation.overloadpacket in READS:
        _waits["reads"] += 1

    plain_args, plain_kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.contents, (args, kwargs))
    if target is not None:
        plain_kwargs["device"] = torch.device("cpu")
    with _own_random_stream(torch.Tag.nondeterministic_seeded in operation.tags):
        result = operation(*plain_args, **plain_kwargs)
    if operation._schema.is_mutable:
        return None if result is None else kwargs.get("out", args[0])
    return tree_map_only(Tensor, DeviceTensor, result) if writes_device else result


def _count_copy(source, to_device, non_blocking=False):
    if _is_on_device(source) != to_device:
        _waits["uploads" if to_device else "downloads"] += 1
        _waits["reads"] += to_device and not non_blocking


def _count_indexing(indices, values=None):
    for tensor in (*indices, values):
        if tensor is not None:
            _count_copy(tensor, to_device=True)
    _waits["reads"] += sum(_is_on_device(index) and index.dtype == torch.bool for index in indices)


def _refuse_host_tensors(operation, tensors):
    writes_host = operation._schema.is_mutable and not _is_on_device(tensors[0])
    if writes_host or any(tensor.dim() and not _is_on_device(tensor) for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got {NAME} and cpu.")


@contextmanager
def _own_random_stream(draws):
    if not draws:
        yield
        return
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(_generator.get_state())
        yield
        _generator.set_state(torch.get_rng_state())


def _cudnn_lstm(lstm, inputs, state, weights, has_bias, layers, dropout, training, *layout):
    """torch has no LSTM for a device written in Python, so this one goes through the host."""
    needs_backward = torch.is_grad_enabled() and weights[0].requires_grad
    if _is_on_device(inputs) and torch.backends.cudnn.enabled and needs_backward and not training:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")
    on_host = tree_map_only(Tensor, Tensor.cpu, (inputs, state, weights))
    return [each.to(inputs.device) for each in lstm(*on_host, has_bias, layers, dropout, training, *layout)]
