"""Where a search's study is kept."""

import os
import shutil
import sqlite3
from pathlib import Path

import optuna
import pytest
from harness import STORED

from rltrain.errors import InputError
from rltrain.sweeps.search.study import open_study

RELEASED = STORED / "format_1" / "search" / "study.db"
ROOT = Path("s ?%")


def contents(study):
    trials = [(each.state, each.value, each.params, each.user_attrs, each.intermediate_values) for each in study.trials]
    return study.user_attrs, study.direction, trials


@pytest.fixture
def released():
    """What Optuna itself reads in the database that is put in the sweep's folder."""
    ROOT.mkdir()
    shutil.copy(RELEASED, ROOT)
    shutil.copy(RELEASED, "study.db")
    return contents(optuna.load_study(study_name="rltrain", storage="sqlite:///study.db"))


def test_a_released_study_is_moved_to_the_journal_once_and_whole(released, monkeypatch):
    def die(*arguments, **options):
        raise KeyboardInterrupt

    for moment in ((optuna.storages.JournalStorage, "create_new_trial"), (Path, "replace")):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(*moment, die)
            with open_study(ROOT):
                pass
    with open_study(ROOT) as study:
        assert contents(study) == released and len(study.trials) == 2
        study.ask()
    with open_study(ROOT) as study:
        assert len(study.trials) == 3
    assert (ROOT / "study.db").read_bytes() == RELEASED.read_bytes()


def test_a_write_to_the_database_that_a_kill_cut_short_is_rolled_back(released):
    if not (pid := os.fork()):
        database = sqlite3.connect(ROOT / "study.db")
        database.execute("pragma cache_size=1")  # so that the change reaches the file before its commit
        database.execute("update study_user_attributes set value_json = ?", ["x" * 10**5])
        os._exit(0)
    os.waitpid(pid, 0)
    assert (ROOT / "study.db").read_bytes() != RELEASED.read_bytes()
    with open_study(ROOT) as study:
        assert contents(study) == released


def test_a_line_of_the_journal_that_a_kill_cut_short_is_dropped():
    with open_study(ROOT) as study:
        study.tell(study.ask(), 1.0)
        study.tell(study.ask(), 2.0)
    os.truncate(ROOT / "study.jsonl", (ROOT / "study.jsonl").stat().st_size - 5)
    with open_study(ROOT) as study:
        study.tell(1, 3.0)
    with open_study(ROOT) as study:
        assert [trial.value for trial in study.trials] == [1.0, 3.0]


@pytest.mark.parametrize("name", ["study.db", "study.jsonl"])
def test_a_damaged_study_is_named_and_kept(name):
    ROOT.mkdir()
    (ROOT / name).write_text("nonsense\n" * 200)
    with pytest.raises(InputError, match=f"{name} is damaged"), open_study(ROOT):
        pass
    assert {path.name for path in ROOT.iterdir()} == {name, "study.lock"}
