"""Locks that admit one writer, and are freed however their holder ends.

Some cluster file systems have no flock. There the holder renews a lease, which is a file beside the locked one.
filelock provides the lease. Its `FileLock` does not serve for the rest, because it cannot tell whether another process
holds a lock without taking it, and its own fallback stays locked when the holder dies on another node.
"""

import fcntl
import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from rltrain.errors import InputError

log = logging.getLogger("rltrain")

# A lease whose holder died on another node is free after this long. All contenders must agree on it: never change it.
LEASE_SECONDS = 60.0
RENEWAL_SECONDS = 2.0
_RETRY_SECONDS = 0.05


@contextmanager
def hold_lock(path: Path, refusal: str, patience: float = 0.5) -> Iterator[None]:
    """Hold the lock on a file. If a live process still holds it after `patience` seconds, raise the `refusal`."""
    refused = InputError(f"{refusal} Stop it, or choose another run_dir.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a")
    except OSError as error:
        raise InputError(f"cannot write to {path.parent}: {error.strerror}. Choose another run_dir.") from error
    with file, ExitStack() as stack:
        deadline = time.monotonic() + patience
        try:
            while not _try_flock(file, fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    raise refused
                time.sleep(_RETRY_SECONDS)
            needs_lease = _lease_file(path).exists()  # its holder's node may have no flock
        except OSError:
            needs_lease = True
        if needs_lease:
            lease = _lease(path)
            if not _acquire(lease, deadline):
                raise refused
            stack.callback(lease.release)
        yield


def is_held(path: Path) -> bool:
    with suppress(OSError), path.open() as file:
        if not _try_flock(file, fcntl.LOCK_SH):
            return True
    if time.time() - _renewed_at(_lease_file(path)) > LEASE_SECONDS:
        return False
    with suppress(OSError), _lease(path).acquire(blocking=False):  # it is free if its holder died on this node
        return False
    return True


def _try_flock(file: IO[str], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _lease_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.lease").absolute()


def _lease(path: Path) -> Any:
    from filelock import SoftFileLease

    return SoftFileLease(
        _lease_file(path),
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=RENEWAL_SECONDS,
        on_compromise=_exit_if_taken,
    )


def _renewed_at(lease_file: Path) -> float:
    try:
        with lease_file.open() as file:  # opening it gets past NFS's cache
            return os.fstat(file.fileno()).st_mtime
    except OSError:
        return 0.0


def _acquire(lease: Any, deadline: float) -> bool:
    """Acquire the lease, or return False if a process that keeps renewing it still holds it at the deadline."""
    path = Path(lease.lock_file)
    first_seen = _renewed_at(path)
    notice_at = time.monotonic() + 3 * RENEWAL_SECONDS
    while True:
        with suppress(TimeoutError):
            lease.acquire(timeout=_RETRY_SECONDS)
            return True
        if _renewed_at(path) not in (first_seen, 0.0):
            if time.monotonic() > deadline:
                return False
        elif time.monotonic() > notice_at:
            notice_at = float("inf")
            log.info("The holder of %s is silent. Waiting up to %d s for it to expire.", path, LEASE_SECONDS)


def _exit_if_taken(loss: Any) -> None:
    """Exit if the lease was taken while this process was frozen, since saving would overwrite the new holder's work."""
    if loss.reason == "owner-changed":
        print(f"rltrain: another process has taken over {Path(loss.lock_file).parent}.", file=sys.stderr, flush=True)
        os._exit(1)
