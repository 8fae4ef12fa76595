"""A tree of plain values and tensors as one safetensors file, with a checksum. Nothing is pickled."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from rltrain.runs.files import write_atomically
from rltrain.runs.migrations import FORMAT_VERSION, check_version


class DamagedError(Exception):
    """A stored file is missing, cut short or altered."""


def digest(tensors: dict[str, Tensor], text: str = "") -> str:
    checksum = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        tensor = tensors[name].detach().cpu().contiguous()
        checksum.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
        checksum.update(tensor.numpy().tobytes())
    return checksum.hexdigest()


def _encode(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Copies arrays into `tensors`. As a recursive closure, it would hold them until a garbage collection."""
    if isinstance(value, Tensor):
        tensors[name] = value.detach().to("cpu", copy=True).contiguous()
        return {"$tensor": name}
    if isinstance(value, np.ndarray):
        tensors[name] = torch.from_numpy(value.copy())
        return {"$array": name}
    if isinstance(value, dict):
        return {key: _encode(part, f"{name}/{key}", tensors) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_encode(part, f"{name}/{index}", tensors) for index, part in enumerate(value)]
    return value.item() if isinstance(value, np.generic) else value


def write_archive(path: Path, tree: dict[str, Any]) -> None:
    tensors: dict[str, Tensor] = {}
    text = json.dumps({key: _encode(value, key, tensors) for key, value in tree.items()})
    metadata = {"format_version": str(FORMAT_VERSION), "tree": text, "sha256": digest(tensors, text)}
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def read_archive(path: Path) -> tuple[dict[str, Any], int]:
    """The tree as it was written, and its format version."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata()
            version = int(metadata["format_version"])
            text = metadata["tree"]
            checksum = metadata["sha256"]
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise DamagedError(f"{path} cannot be read") from error
    check_version(version, path)
    if digest(tensors, text) != checksum:
        raise DamagedError(f"{path} does not match its checksum")

    def decode(value: dict[str, Any]) -> Any:
        if "$tensor" in value:
            return tensors[value["$tensor"]]
        return tensors[value["$array"]].numpy() if "$array" in value else value

    return json.loads(text, object_hook=decode), version


def read_plain_entry(path: Path, key: str) -> Any:
    """One entry that holds no tensors, from the header alone. None if the file cannot be read."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return json.loads(file.metadata()["tree"])[key]
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError):
        return None
