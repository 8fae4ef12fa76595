"""Upgrades what earlier releases stored for a search: its study, the record of its spec, and its best.yaml."""

import shutil
import sqlite3
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from rltrain.errors import InputError
from rltrain.runs.files import write_atomically
from rltrain.system.imports import import_extra
from rltrain.system.terminal import say


def convert_database(journal: Path, study_name: str, open_journal: Callable[[Path], Any]) -> None:
    """Write the journal from the SQLite database in which format 1 kept the study, if there is one."""
    database = journal.with_name("study.db")
    if not database.exists():
        return
    from sqlalchemy.exc import DatabaseError

    optuna = import_extra("optuna", "search")
    # SQLite reads a copy, where it can lock the file and roll back a write that was cut short.
    with tempfile.TemporaryDirectory() as folder:
        for path in database.parent.glob(f"{database.name}*"):
            shutil.copyfile(path, Path(folder, path.name))
        new = open_journal(Path(folder, journal.name))
        try:
            # Unlike a URL, a creator allows any character in the path.
            creator = {"creator": lambda: sqlite3.connect(Path(folder, database.name))}
            old = optuna.storages.RDBStorage("sqlite://", engine_kwargs=creator)
            if study_name in optuna.get_all_study_names(old):
                optuna.copy_study(from_study_name=study_name, from_storage=old, to_storage=new)
        except (DatabaseError, optuna.exceptions.StorageInternalError) as error:
            raise InputError(f"{database} is damaged. Restore it, or choose another run_dir.") from error
        old.engine.dispose()
        write_atomically(journal, Path(folder, journal.name).read_bytes())
    say(f"The study goes on in {journal}. {database.name} is left as it is, and no longer used.")


def upgrade_study(study: Any, root: Path) -> dict[str, Any]:
    """Return a study's attributes in the current format. Its first trial with a run supplies a missing config."""
    attributes = dict(study.user_attrs)
    if "question" in attributes:
        attributes["spec"] = {"eval.metric": "return", "eval.goal": "max"} | attributes["question"]
        attributes["spec"].pop("automatic_keys", None)
        for trial in study.trials:
            if "settings" not in trial.user_attrs:  # starting a trial took several writes, and a kill came between
                study.tell(trial.number, state=type(trial.state).FAIL, skip_if_finished=True)
                continue
            name = trial.user_attrs.get("folder", f"trial-{trial.number:03d}_seed-{attributes['spec']['seeds'][0]}")
            if (file := root / name / "config.yaml").is_file():
                config = {"values": trial.user_attrs["settings"], "yaml": file.read_text(errors="replace")}
                attributes.setdefault("config", config)
    return attributes


def is_unsigned_winner(path: Path) -> bool:
    """Return whether a best.yaml holds nothing but values of one trial, as it did before it had a checksum."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        text = path.read_text().removeprefix("# @package _global_\n")
        winner = yaml.safe_load(text)
        if winner and isinstance(winner, dict) and "#" not in text:
            winner.pop("defaults", None)
            trials = path.parent.glob("*/config.yaml")
            return any(_contains(yaml.safe_load(file.read_bytes()), winner) for file in trials)
    return False


def _contains(whole: Any, part: Any) -> bool:
    if isinstance(whole, dict) and isinstance(part, dict):
        return all(key in whole and _contains(whole[key], value) for key, value in part.items())
    return whole == part
