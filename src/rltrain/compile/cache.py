"""The folder that compiled code is kept in, and files in it that prove themselves whole.

Machine code is loaded from there, so the folder must be the user's own.
"""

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
SEAL_BYTES = hashlib.sha256().digest_size

_pinned_folder: ContextVar[Path | None] = ContextVar("cache folder", default=None)


def cache_folder() -> Path:
    """Return the user's own folder, or one for this process alone if that cannot be used."""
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
    """Inductor takes its folder from the same variable as `cache_folder`, which meanwhile keeps its answer."""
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
    is_torchs = chosen.parent == Path(tempfile.gettempdir()) and re.fullmatch("torchinductor_.+", chosen.name)
    if chosen.name and not is_torchs:
        return chosen / f"rltrain-{os.getuid()}"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rltrain", "compiled")


@cache
def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="rltrain-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def write_sealed(path: Path, data: bytes) -> None:
    """Write `data` and then its checksum. The file appears at once and whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
        draft = Path(drafts, path.name)
        draft.write_bytes(data + _seal(path, data))
        draft.replace(path)


def read_sealed(path: Path) -> bytes | None:
    """Return what `write_sealed` wrote, or None if the file is missing or damaged."""
    try:
        contents = path.read_bytes()
    except OSError:
        return None
    data = contents[:-SEAL_BYTES]
    return data if contents[-SEAL_BYTES:] == _seal(path, data) else None


def _seal(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def cache_key(description: str) -> str:
    """Return a name for compiled code, which also tells apart the processor, torch, and how rltrain compiles."""
    surroundings = build_target(), torch.__version__, torch._C.__file__, sys.version, _own_checksum()
    return hashlib.sha256(repr((surroundings, description)).encode()).hexdigest()


def build_target() -> str:
    """Describe what machine code is built for and by. The nodes of a cluster may differ in that, and share a cache."""
    return repr((processor_name(), processor_features(), torch.backends.cpu.get_cpu_capability(), os.getenv("CXX")))


@cache
def _own_checksum() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.*")))).hexdigest()
