"""Remembers what the user has typed or trusted, in their own state folder.

Each approval is an empty file named by a checksum. So jobs on many nodes need no lock, and no argument is stored.
"""

import hashlib
import itertools
import os
import stat
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from rltrain.errors import InputError
from rltrain.trust.module_origin import origins

# Set while a command with trust=true runs, so that a sweep's jobs inherit it.
_TRUSTING = "_RLTRAIN_TRUSTING"

_unwritten: set[str] = set()
_UNWRITTEN_KEY = os.urandom(32)


class Action(NamedTuple):
    """Something that a folder asks for, beyond what rltrain ships."""

    description: str  # what follows "it would"
    details: Any  # plain values. An approval holds only for equal ones
    module: str = ""  # the one that it imports


def approve(actions: Iterable[Action]) -> None:
    """If nothing can be written, the approval holds for this process only."""
    names = {name for action in actions for name in _names(action, remembering=True)}
    for name in names:
        for folder in _writable_folders():
            with suppress(OSError):
                (folder / name).touch()
                break
        else:
            _unwritten.add(name)


def require_approval(actions: Sequence[Action], source: Path | str) -> None:
    """Refuse, unless the user has approved all of them before or does so now."""
    folders = [folder for folder in _folders() if _is_usable(folder)]

    def is_approved(action: Action) -> bool:
        return any(name in _unwritten or any((each / name).exists() for each in folders) for name in _names(action))

    if not os.environ.get(_TRUSTING) and (unknown := [each for each in actions if not is_approved(each)]):
        listed = ", and ".join(dict.fromkeys(" ".join(action.description.split()) for action in unknown))
        raise InputError(f"{source} would {listed}. If you trust that, add trust=true.")
    approve(actions)  # the module may have been moved or edited


@contextmanager
def trusting(trust: bool) -> Iterator[None]:
    """Within, `trust=true` approves whatever a folder asks for."""
    is_new = trust and _TRUSTING not in os.environ
    if is_new:
        os.environ[_TRUSTING] = "1"
    try:
        yield
    finally:
        if is_new:
            del os.environ[_TRUSTING]


def take_trust(arguments: Sequence[str]) -> tuple[list[str], bool]:
    """Return the arguments without `trust=`, and its value. It is no config key, so that no file can set it."""
    typed = [each for each in arguments if isinstance(each, str) and each.lstrip("+").startswith("trust=")]
    value = typed[-1].partition("=")[2].lower() if typed else "false"
    if value not in ("true", "false"):
        raise InputError(f"{typed[-1]} is not allowed: it should be true or false.")
    return [each for each in arguments if each not in typed], value == "true"


def private_key() -> bytes:
    """Return random bytes that only this user has. If nothing can be written, they hold for this process only."""
    for folder in _writable_folders():
        with suppress(OSError):
            if not (path := folder / "key").exists():
                with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as draft, suppress(FileExistsError):
                    draft.write(os.urandom(32))
                    os.link(draft.name, path)  # of the jobs that start together, the first one wins
            return path.read_bytes()
    return _UNWRITTEN_KEY


def _writable_folders() -> Iterator[Path]:
    for folder in _folders():
        with suppress(OSError):
            folder.parent.mkdir(parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)
        if _is_usable(folder):
            yield folder


def _names(action: Action, remembering: bool = False) -> Iterator[str]:
    """A module that cannot be found has no origin. Its import then fails with a better message than a refusal."""
    found = origins(action.module, may_be_stale=remembering)
    first = next(found, "")
    for origin in itertools.chain([first], found, [""] if remembering else []):
        yield hashlib.sha256(ascii([_ordered(action.details), origin]).encode()).hexdigest()


def _ordered(value: Any) -> Any:
    if isinstance(value, dict):
        return {ascii(key): _ordered(value[key]) for key in sorted(value, key=ascii)}
    return [_ordered(part) for part in value] if isinstance(value, list | tuple) else value


def _folders() -> list[Path]:
    """The second is for a home that cannot be written, as in many containers."""
    choices = os.environ.get("XDG_STATE_HOME", ""), os.path.expanduser("~/.local/state")
    folders = [Path(each, "rltrain", "trusted") for each in choices if os.path.isabs(each)][:1]
    return [*folders, Path(tempfile.gettempdir(), f"rltrain-trusted-{os.getuid()}")]


def _is_usable(folder: Path) -> bool:
    """Anyone could have made the one in the temporary folder, so that one must be the user's alone."""
    try:
        status = folder.lstat()
    except OSError:
        return False
    is_private = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o022
    return is_private or (folder != _folders()[-1] and os.access(folder, os.X_OK))
