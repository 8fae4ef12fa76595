"""Opens a search's Optuna study. It is stored as a journal, which unlike SQLite needs no file locks."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rltrain.errors import InputError
from rltrain.runs.files import write_atomically
from rltrain.runs.locks import hold_lock
from rltrain.runs.migrations.searches import convert_database
from rltrain.system.imports import import_extra

NAME = "rltrain"
# Only the holder of study.lock writes. Optuna's own lock would outlive a kill, and stall the next search.
_NO_LOCK = SimpleNamespace(acquire=lambda: True, release=lambda: None)


@contextmanager
def open_study(root: Path, goal: str = "max") -> Iterator[Any]:
    optuna = import_extra("optuna", "search")
    journal = root / "study.jsonl"
    with hold_lock(root / "study.lock", f"another search is running in {root}."):
        if journal.exists():
            _drop_torn_line(journal)
        else:
            convert_database(journal, NAME, _storage)
        try:
            storage = _storage(journal)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{journal} is damaged. Restore it, or choose another run_dir.") from error
        yield optuna.create_study(storage=storage, study_name=NAME, direction=f"{goal}imize", load_if_exists=True)


def _storage(journal: Path) -> Any:
    storages = import_extra("optuna", "search").storages
    return storages.JournalStorage(storages.journal.JournalFileBackend(str(journal), _NO_LOCK))


def _drop_torn_line(journal: Path) -> None:
    """Drop a last line that a kill cut short, since the next line would be joined to it."""
    whole, newline, torn = journal.read_bytes().rpartition(b"\n")
    if torn:
        write_atomically(journal, whole + newline)
