"""A tree of plain values and tensors as one safetensors file, with a checksum. Nothing is pickled."""

import hashlib
import io
import json
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
from torch import Tensor

from rltrain.runs.files import write_atomically
from rltrain.runs.migrations.upgrade import FORMAT_VERSION, check_version
from rltrain.state.encoding import decode, encode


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
    """The tree as it was written, and its format version.

    The file is opened only once, so a run that replaces or deletes it meanwhile does no harm.
    """
    try:
        data = path.read_bytes()
        metadata = _read_metadata(io.BytesIO(data))
        version = int(metadata["format_version"])
        text = metadata["tree"]
        checksum = metadata["sha256"]
        tensors = safetensors.torch.load(data)
        del data
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    except (OSError, safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
        raise DamagedError(f"{path} cannot be read") from error
    check_version(version, path)
    if digest(tensors, text) != checksum:
        raise DamagedError(f"{path} does not match its checksum")
    return decode(text, tensors, version), version


def read_plain_entry(path: Path, key: str) -> Any:
    """One entry that holds no tensors, from the header alone. None if the file cannot be read."""
    try:
        with path.open("rb") as file:
            metadata = _read_metadata(file)
        return decode(json.dumps(json.loads(metadata["tree"])[key]), {}, int(metadata["format_version"]))
    except (OSError, LookupError, TypeError, ValueError):
        return None


def _read_metadata(file: BinaryIO) -> dict[str, str]:
    """A safetensors file begins with the length of its header, which is JSON and ends where the tensors begin."""
    length = int.from_bytes(file.read(8), "little")
    size = file.seek(0, io.SEEK_END)
    file.seek(8)
    header = json.loads(file.read(min(length, size)))
    ends = [header[name]["data_offsets"][1] for name in header if name != "__metadata__"]
    if 8 + length + max(ends, default=0) != size:
        raise ValueError("the file does not have the size that its header gives")
    return header["__metadata__"]
