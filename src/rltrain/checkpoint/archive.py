"""Stores a tree of plain values and tensors as one safetensors file, with a checksum. Nothing is pickled."""

import io
import json
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch

from rltrain.runs.files import write_atomically
from rltrain.runs.migrations.upgrade import FORMAT_VERSION, check_version, upgrade_encoding, upgrade_header
from rltrain.state.encoding import decode, digest, encode


class DamagedError(Exception):
    """A stored file is missing, cut short or altered."""


def write_archive(path: Path, tree: dict[str, Any]) -> None:
    """Write the tree, or raise an InputError and write nothing if it holds a value that cannot be stored."""
    text, tensors = encode(tree)
    metadata = {"format_version": str(FORMAT_VERSION), "tree": text, "sha256": digest(tensors, text)}
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def read_archive(path: Path) -> tuple[dict[str, Any], int]:
    """Return the tree as it was written, and its format version.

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
    return decode(upgrade_encoding(text, tensors, version), tensors), version


def read_plain_entry(path: Path, key: str) -> Any:
    """Return an entry that holds no tensors, from the header alone, or None if the file cannot be read."""
    try:
        with path.open("rb") as file:
            metadata = _read_metadata(file)
        header = upgrade_header(metadata["tree"], int(metadata["format_version"]))
        return decode(json.dumps(header[key]), {})
    except (OSError, LookupError, TypeError, ValueError):
        return None


def _read_metadata(file: BinaryIO) -> dict[str, str]:
    """Read a safetensors file's metadata. The file holds the header's length, the JSON header, and then the tensors."""
    length = int.from_bytes(file.read(8), "little")
    size = file.seek(0, io.SEEK_END)
    file.seek(8)
    header = json.loads(file.read(min(length, size)))
    ends = [header[name]["data_offsets"][1] for name in header if name != "__metadata__"]
    if 8 + length + max(ends, default=0) != size:
        raise ValueError("the file does not have the size that its header gives")
    return header["__metadata__"]
