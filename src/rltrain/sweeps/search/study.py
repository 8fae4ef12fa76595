"""Where a search's Optuna study is stored: a journal, which unlike SQLite needs no locks of the file system."""

import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rltrain.errors import InputError
from rltrain.runs.files import write_atomically
from rltrain.runs.locks import hold_lock
from rltrain.system.imports import import_extra
from rltrain.system.terminal import say

NAME = "rltrain"
JOURNAL = "study.jsonl"
DATABASE = "study.db"  # where format 1 kept it


class _AlreadyLocked:
    """Only the holder of study.lock writes. Optuna's own lock would outlive a kill, and stall the next search."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


@contextmanager
def open_study(root: Path, goal: str = "max") -> Iterator[Any]:
    optuna = import_extra("optuna", "search")
    journal = root / JOURNAL
    with hold_lock(root / "study.lock", f"another search is running in {root}."):
        if journal.exists():
            _drop_torn_line(journal)
        elif (root / DATABASE).exists():
            write_atomically(journal, _as_journal(root / DATABASE))
            say(f"The study goes on in {journal}. {DATABASE} is left as it is, and no longer used.")
        try:
            storage = _storage(journal)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{journal} is damaged. Restore it, or choose another run_dir.") from error
        yield optuna.create_study(storage=storage, study_name=NAME, direction=f"{goal}imize", load_if_exists=True)


def _storage(journal: Path) -> Any:
    storages = import_extra("optuna", "search").storages
    return storages.JournalStorage(storages.journal.JournalFileBackend(str(journal), _AlreadyLocked()))


def _drop_torn_line(journal: Path) -> None:
    """A kill can cut the last line short, and the next would be joined to it."""
    whole, newline, torn = journal.read_bytes().rpartition(b"\n")
    if torn:
        write_atomically(journal, whole + newline)


def _as_journal(database: Path) -> bytes:
    """Read from a copy, where SQLite has its locks and may roll back a write that was cut short."""
    from sqlalchemy.exc import DatabaseError

    optuna = import_extra("optuna", "search")
    with tempfile.TemporaryDirectory() as folder:
        for path in database.parent.glob(f"{DATABASE}*"):
            shutil.copyfile(path, Path(folder, path.name))
        journal = Path(folder, JOURNAL)
        new = _storage(journal)
        try:
            # A creator, not a URL, so that any character may be in the path.
            creator = {"creator": lambda: sqlite3.connect(Path(folder, DATABASE))}
            old = optuna.storages.RDBStorage("sqlite://", engine_kwargs=creator)
            if NAME in optuna.get_all_study_names(old):
                optuna.copy_study(from_study_name=NAME, from_storage=old, to_storage=new)
        except (DatabaseError, optuna.exceptions.StorageInternalError) as error:
            raise InputError(f"{database} is damaged. Restore it, or choose another run_dir.") from error
        old.engine.dispose()
        return journal.read_bytes()
