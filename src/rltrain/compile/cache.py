"""The cache of compiled code. Machine code is loaded from it, so its folder must belong to the user."""

import atexit
import hashlib
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path

import torch

from rltrain.system.machine import processor_features, processor_name

CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
CHECKSUM_BYTES = hashlib.sha256().digest_size

_pinned_folder: ContextVar[Path | None] = ContextVar("cache folder", default=None)


def cache_folder() -> Path:
    """Return the user's cache folder, or a temporary one if that folder is unsafe or cannot be written."""
    if pinned := _pinned_folder.get():
        return pinned
    with suppress(OSError, RuntimeError):
        folder = _chosen_folder().absolute()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if status.st_uid == os.getuid() and not status.st_mode & stat.S_IWOTH and os.access(folder, os.W_OK):
            return folder
    return _temporary_folder()


@contextmanager
def inductor_caching_in(folder: Path) -> Iterator[None]:
    """Point Inductor's cache at `folder`. `cache_folder` reads the same variable, so its result is pinned first."""
    from unittest.mock import patch  # it is slow to import, and a warm start never comes here

    token = _pinned_folder.set(cache_folder())
    try:
        with patch.dict(os.environ, {CACHE_VARIABLE: str(folder), "TRITON_CACHE_DIR": str(folder / "triton")}):
            yield
    finally:
        _pinned_folder.reset(token)


def _chosen_folder() -> Path:
    chosen = Path(os.environ.get(CACHE_VARIABLE, ""))
    # Building any of torch's optimisers sets the variable to a place in the shared temporary folder.
    is_torch_default = chosen.parent == Path(tempfile.gettempdir()) and re.fullmatch("torchinductor_.+", chosen.name)
    if chosen.name and not is_torch_default:
        return chosen / f"rltrain-{os.getuid()}"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rltrain", "compiled")


@cache
def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="rltrain-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def write_checked(path: Path, data: bytes) -> None:
    """Write `data`, followed by its checksum, to `path` atomically."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
        draft = Path(drafts, path.name)
        draft.write_bytes(data + _checksum(path, data))
        draft.replace(path)


def read_checked(path: Path) -> bytes | None:
    """Return the data that `write_checked` wrote, or None if the file is missing or damaged."""
    try:
        contents = path.read_bytes()
    except OSError:
        return None
    data = contents[:-CHECKSUM_BYTES]
    return data if contents[-CHECKSUM_BYTES:] == _checksum(path, data) else None


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def cache_key(description: str) -> str:
    """Hash `description` together with the processor, the versions of torch and Python, and this package's code."""
    toolchain = build_target(), torch.__version__, torch._C.__file__, sys.version, _package_checksum()
    return hashlib.sha256(repr((toolchain, description)).encode()).hexdigest()


def build_target() -> str:
    """Describe the processor and the C++ compiler, which may differ between cluster nodes that share a cache."""
    return repr((processor_name(), processor_features(), torch.backends.cpu.get_cpu_capability(), os.getenv("CXX")))


@cache
def _package_checksum() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.*")))).hexdigest()
