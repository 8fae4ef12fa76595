"""Encodes a tree of values as JSON and named tensors, and decodes it with every type and key as it was.

A type that JSON lacks is written as a mapping whose one key is a tag that begins with `$`.
"""

import hashlib
import io
import json
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.errors import InputError

# Arrays of any other dtype are stored as the bytes of an .npy file.
_TENSOR_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
_COLLECTIONS = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}


def encode(tree: dict[str, Any]) -> tuple[str, dict[str, Tensor]]:
    """Return the JSON text, and copies in main memory of the tensors that it names."""
    tensors: dict[str, Tensor] = {}
    try:
        return json.dumps({key: _encode(value, key, tensors) for key, value in tree.items()}), tensors
    except RecursionError:
        raise InputError("a checkpoint cannot hold a value that contains itself. Leave that reference out.") from None


def _encode(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    # This is no closure of `encode`, because a recursive one would hold the tensors until a garbage collection.
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return _encode_array(value, name, tensors)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    if isinstance(value, complex):
        return {"$complex": [value.real, value.imag]}
    if isinstance(value, dict):
        parts = [_encode(part, f"{name}/{key}", tensors) for key, part in value.items()]
        if all(type(key) is str and not key.startswith("$") for key in value):
            return dict(zip(value, parts))
        return {"$items": [[_encode(key, f"{name}/key", tensors), part] for key, part in zip(value, parts)]}
    if not isinstance(value, list | deque | tuple | set | frozenset):
        raise _refusal(name, f"a {type(value).__name__}")
    parts = [_encode(part, f"{name}/{index}", tensors) for index, part in enumerate(value)]
    if isinstance(value, deque):
        return {"$deque": [parts, value.maxlen]}
    return next(({tag: parts} for tag, kind in _COLLECTIONS.items() if isinstance(value, kind)), parts)


def _encode_array(value: Tensor | np.ndarray | np.generic, name: str, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_quantized:
            raise _refusal(name, "a sparse or quantised tensor")
        copy = value.detach().to("cpu", copy=True).contiguous()
        if copy.is_complex():
            return {"$complex_tensor": _add(torch.view_as_real(copy), name, tensors)}
        return {"$tensor": _add(copy, name, tensors)}
    if value.dtype.hasobject or isinstance(value, np.ma.MaskedArray):
        raise _refusal(name, "an array of objects" if value.dtype.hasobject else "a masked array")
    is_common = value.dtype.name in _TENSOR_DTYPES and value.dtype.isnative
    if isinstance(value, np.generic):
        if is_common:
            return {"$number": [value.dtype.name, value.item()]}
        return {"$scalar": _encode_array(np.asarray(value), name, tensors)}
    if is_common:
        return {"$array": _add(torch.from_numpy(np.array(value, value.dtype.name, order="C")), name, tensors)}
    file = io.BytesIO()
    np.save(file, value, allow_pickle=False)
    return {"$npy": _add(torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8), name, tensors)}


def _add(tensor: Tensor, name: str, tensors: dict[str, Tensor]) -> str:
    """Add a tensor under a unique name, and return that. Paths are not unique, since 0 and "0" give the same one."""
    while name in tensors:
        name += "'"
    tensors[name] = tensor
    return name


def _refusal(name: str, what: str) -> InputError:
    return InputError(f"a checkpoint cannot hold {what}, at {name}. Give plain values, arrays or tensors instead.")


def decode(text: str, tensors: dict[str, Tensor]) -> Any:
    readers: dict[str, Callable[[Any], Any]] = {
        **_COLLECTIONS,
        "$tensor": lambda name: tensors[name],
        "$array": lambda name: tensors[name].numpy(),
        "$complex_tensor": lambda name: torch.view_as_complex(tensors[name]),
        "$npy": lambda name: np.load(io.BytesIO(tensors[name].numpy().tobytes()), allow_pickle=False),
        "$scalar": lambda array: array[()],
        "$number": lambda pair: np.dtype(pair[0]).type(pair[1]),
        "$bytes": bytes.fromhex,
        "$complex": lambda pair: complex(*pair),
        "$deque": lambda pair: deque(*pair),
        "$items": dict,
    }

    def read(mapping: dict[str, Any]) -> Any:
        tag = next(iter(mapping), "")
        return readers[tag](mapping[tag]) if tag in readers else mapping

    return json.loads(text, object_hook=read)


def digest(tensors: dict[str, Tensor], text: str = "") -> str:
    checksum = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        tensor = tensors[name].detach().cpu().contiguous()
        checksum.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
        checksum.update(tensor.reshape(-1).view(torch.uint8).numpy().tobytes() if tensor.numel() else b"")
    return checksum.hexdigest()
