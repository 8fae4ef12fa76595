"""Remembers, in the user's state folder, which code and arguments the user has typed or trusted.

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
    """Something that a run's folder would make rltrain do, beyond using the code that ships with it."""

    description: str  # it completes the sentence "RUN would ..."
    details: Any  # plain values; an approval applies only to equal details
    module: str = ""  # the module that the action imports


def approve(actions: Iterable[Action]) -> None:
    """Record approvals for these actions. If no folder is writable, they last only as long as this process."""
    names = {name for action in actions for name in _names(action, is_recording=True)}
    for name in names:
        for folder in _writable_folders():
            with suppress(OSError):
                (folder / name).touch()
                break
        else:
            _unwritten.add(name)


def require_approval(actions: Sequence[Action], source: Path | str) -> None:
    """Raise an error unless the user has approved every action before, or has given trust=true now."""
    folders = [folder for folder in _folders() if _is_usable(folder)]

    def is_approved(action: Action) -> bool:
        return any(name in _unwritten or any((path / name).exists() for path in folders) for name in _names(action))

    if not os.environ.get(_TRUSTING) and (unknown := [action for action in actions if not is_approved(action)]):
        listed = ", and ".join(dict.fromkeys(" ".join(action.description.split()) for action in unknown))
        raise InputError(f"{source} would {listed}. If you trust that, add trust=true.")
    approve(actions)  # renew them, since a module may have been moved or edited


@contextmanager
def trusting(trust: bool) -> Iterator[None]:
    """If `trust` is true, approve every action that is required during the block."""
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
    trust_arguments = [text for text in arguments if isinstance(text, str) and text.lstrip("+").startswith("trust=")]
    value = trust_arguments[-1].partition("=")[2].lower() if trust_arguments else "false"
    if value not in ("true", "false"):
        raise InputError(f"{trust_arguments[-1]} is not allowed: it should be true or false.")
    return [text for text in arguments if text not in trust_arguments], value == "true"


def private_key() -> bytes:
    """Return a random key that only this user has. If no folder is writable, it lasts only as long as this process."""
    for folder in _writable_folders():
        with suppress(OSError):
            if not (path := folder / "key").exists():
                with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as draft, suppress(FileExistsError):
                    draft.write(os.urandom(32))
                    os.link(draft.name, path)  # if several jobs start together, the first link wins
            return path.read_bytes()
    return _UNWRITTEN_KEY


def _writable_folders() -> Iterator[Path]:
    for folder in _folders():
        with suppress(OSError):
            folder.parent.mkdir(parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)
        if _is_usable(folder):
            yield folder


def _names(action: Action, is_recording: bool = False) -> Iterator[str]:
    """Yield the file names that can record this action's approval: one for each origin of its module.

    A missing module has the origin "", so that the user gets its import error and not a refusal.
    """
    module_origins = origins(action.module, may_be_stale=is_recording)
    first = next(module_origins, "")
    for origin in itertools.chain([first], module_origins, [""] if is_recording else []):
        yield hashlib.sha256(ascii([_ordered(action.details), origin]).encode()).hexdigest()


def _ordered(value: Any) -> Any:
    if isinstance(value, dict):
        return {ascii(key): _ordered(value[key]) for key in sorted(value, key=ascii)}
    return [_ordered(part) for part in value] if isinstance(value, list | tuple) else value


def _folders() -> list[Path]:
    """Return the state folder, and then a temporary folder for when home is read-only, as in many containers."""
    choices = os.environ.get("XDG_STATE_HOME", ""), os.path.expanduser("~/.local/state")
    folders = [Path(base, "rltrain", "trusted") for base in choices if os.path.isabs(base)][:1]
    return [*folders, Path(tempfile.gettempdir(), f"rltrain-trusted-{os.getuid()}")]


def _is_usable(folder: Path) -> bool:
    """Return whether to use a folder. Anyone can create the temporary one, so that must be private to the user."""
    try:
        status = folder.lstat()
    except OSError:
        return False
    is_private = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o022
    return is_private or (folder != _folders()[-1] and os.access(folder, os.X_OK))
