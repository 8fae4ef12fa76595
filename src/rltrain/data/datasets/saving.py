"""Writes a Minari dataset atomically.

HDF5 can crash its process when a write fails. So a child process writes the dataset into a hidden folder, which is
renamed once it is complete.
"""

import os
import re
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from rltrain.errors import InputError
from rltrain.system.imports import import_extra

_REMEDY = "Free some space, or choose another folder with MINARI_DATASETS_PATH."


def dataset_id(name: str) -> str:
    """Return the Minari id for a recording called `name`. Raise if it is malformed, taken or not writable."""
    minari = import_extra("minari", "imitation")
    identifier = name if name.rpartition("-v")[2].isdigit() else f"{name}-v0"
    try:
        minari.dataset.minari_dataset.parse_dataset_id(identifier)
    except (ValueError, TypeError):
        raise InputError(
            f"record={name} is not a Minari id. Use letters, digits, - and _, as in cheetah/expert."
        ) from None
    path = minari.storage.get_dataset_path() / identifier
    if os.path.lexists(path):
        raise InputError(f"dataset {identifier} exists. Choose another name or version, or `minari delete` it.")
    folder = next(parent for parent in path.parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise InputError(f"cannot record {identifier}: {folder} is not a folder that you can write to.")
    return identifier


def save_dataset(identifier: str, episodes: list[Any], **options: Any) -> Path:
    """Write the dataset and return its folder. `options` go to Minari's `create_dataset_from_buffers`."""
    minari = import_extra("minari", "imitation")
    path = minari.storage.get_dataset_path() / identifier
    # This is the outermost folder that does not exist yet: the dataset's own, or that of its namespace.
    new_folder = next((folder for folder in reversed(path.parents) if not folder.exists()), path)
    relative_path = new_folder.relative_to(minari.storage.get_dataset_path())
    try:
        with tempfile.TemporaryDirectory(prefix=".", dir=new_folder.parent) as draft:

            def create() -> None:
                os.environ["MINARI_DATASETS_PATH"] = os.path.abspath(draft)
                minari.create_dataset_from_buffers(identifier, episodes, **options)

            if failure := _run_in_child(create):
                raise InputError(f"cannot record {identifier}: {failure}")
            Path(draft, relative_path).rename(new_folder)
    except OSError as error:
        raise InputError(f"cannot record {identifier}: {error.strerror}. {_REMEDY}") from error
    return path


def _run_in_child(work: Callable[[], None]) -> str:
    """Run `work` in a forked process, which needs no copy of the episodes. Return why it failed, or else ""."""
    reading, writing = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # Minari asks for an author and a link
        if not (child := os.fork()):
            _work_and_exit(work, writing)
    os.close(writing)
    try:
        with open(reading, errors="replace") as pipe:
            failure = pipe.read()
    except BaseException:
        os.kill(child, signal.SIGKILL)
        raise
    finally:
        status = os.waitpid(child, 0)[1]
    return failure or (f"the process that wrote it crashed. {_REMEDY}" if status else "")


def _work_and_exit(work: Callable[[], None], pipe: int) -> NoReturn:
    def fail(error: BaseException | None) -> None:
        os.write(pipe, _describe(error).encode(errors="replace"))
        os._exit(1)

    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        # A write can also fail while h5py frees an object, where no error can be raised.
        sys.excepthook = lambda kind, error, traceback: fail(error)
        sys.unraisablehook = lambda unraisable: fail(unraisable.exc_value)
        work()
        os._exit(0)
    except BaseException as error:
        fail(error)
    finally:
        os._exit(1)


def _describe(error: BaseException | None) -> str:
    """Describe a failed write in one line. HDF5 buries the system's error number in a long text."""
    if number := re.search(r"(?i)errno(?: =)? (\d+)", str(error)):
        return f"{os.strerror(int(number[1]))}. {_REMEDY}"
    return " ".join(f"{type(error).__name__}: {error}".split())
