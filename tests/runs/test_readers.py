"""Reading a run while it saves and prunes."""

from pathlib import Path

import pytest
import safetensors.torch
from harness import SMALL, read_checkpoint, train

from rltrain.analysis.runs import find_runs
from rltrain.checkpoint import store as checkpoints
from rltrain.checkpoint.store import Checkpoints
from rltrain.errors import InputError
from rltrain.runs.folder import RunFolder


@pytest.fixture
def saved():
    train(f"{SMALL['a2c']} env=toy_envs:Counter total_steps=16 run_dir=r")
    return Checkpoints(Path("r/checkpoints"))


def save_before(monkeypatch, saved, owner, name, steps):
    """The run saves at the next of these steps, and keeps only that checkpoint, just before each call."""
    tree, function = read_checkpoint(saved.path(16)), getattr(owner, name)

    def late(*arguments):
        if steps:
            saved.save(steps[0], tree | {"steps": steps.pop(0)}, keep=1)
        return function(*arguments)

    monkeypatch.setattr(owner, name, late)


@pytest.mark.parametrize("read", [Checkpoints.peek, lambda saved: saved.read("latest")])
def test_a_checkpoint_that_is_pruned_before_it_is_opened_gives_way_to_the_newer(read, saved, monkeypatch):
    monkeypatch.setattr(checkpoints, "log", None)  # there is nothing to warn of
    save_before(monkeypatch, saved, checkpoints, "read_archive", [32, 48, 64])
    assert read(saved)["steps"] == 64


def test_a_checkpoint_that_is_pruned_after_it_is_opened_is_read_whole(saved, monkeypatch):
    save_before(monkeypatch, saved, safetensors.torch, "load", [32])
    assert saved.read(16)["steps"] == 16 and saved.steps() == [32]


def test_a_pruned_step_is_not_called_damaged(saved, monkeypatch):
    save_before(monkeypatch, saved, checkpoints, "read_archive", [32])
    with pytest.raises(InputError, match=r"no checkpoint 16\. Choose from: latest, best, 32\."):
        saved.read(16)


def test_there_is_a_best_while_the_way_of_scoring_changes(saved, monkeypatch):
    write, found = checkpoints.write_archive, []
    monkeypatch.setattr(checkpoints, "write_archive", lambda *each: (found.append(saved.read("best")), write(*each)))
    saved.save_if_best(saved.read("best") | {"cap_raises": 1, "steps": 32}, lambda score, best: False)
    assert [tree["steps"] for tree in (*found, saved.read("best"))] == [16, 32]


def test_a_run_that_has_no_summary_yet_is_running(saved):
    Path("r/summary.json").unlink()
    with RunFolder("r").locked():
        assert [(run.status, run.has_failed) for run in find_runs(["r"])] == [("running", False)]
