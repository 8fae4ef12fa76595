"""A tree of plain values and tensors as one safetensors file, with a checksum. Nothing is pickled."""

import hashlib
import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from rltrain.runs.encoding import decode, encode
from rltrain.runs.files import write_atomically
from rltrain.runs.migrations import FORMAT_VERSION, check_version


class DamagedError(Exception):
    """A stored file is missing, cut short or altered."""


def digest(tensors: dict[str, Tensor], text: str = "") -> str:
    checksum = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        tensor = tensors[name].detach().cpu().contiguous()
        checksum.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
        checksum.update(tensor.reshape(-1).view(torch.uint8).numpy().tobytes() if tensor.numel() else b"")
    return checksum.hexdigest()


def write_archive(path: Path, tree: dict[str, Any]) -> None:
    """Raises an InputError, and writes nothing, if the tree holds what cannot be stored."""
    text, tensors = encode(tree)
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
    return decode(text, tensors, version), version


def read_plain_entry(path: Path, key: str) -> Any:
    """One entry that holds no tensors, from the header alone. None if the file cannot be read."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata()
        return decode(json.dumps(json.loads(metadata["tree"])[key]), {}, int(metadata["format_version"]))
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError):
        return None
