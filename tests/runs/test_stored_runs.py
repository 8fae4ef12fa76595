"""What every release stored still acts and learns as that release recorded. scripts/store_runs.py makes the records."""

import json
import shlex
import shutil

import numpy as np
import pytest
import torch
from harness import STORED, InProcess, rows, summary

import rltrain
from rltrain.runs.archive import digest

RECORDS = sorted(STORED.glob("format_*/*.json"))
RUNS = [path for path in RECORDS if (path.with_suffix("") / "config.yaml").exists()]
FORMATS = sorted(STORED.glob("format_*"))
# Another processor rounds differently, and a few gradient steps make that larger.
CLOSE = {"rel": 2e-3, "abs": 2e-5}


def label(path):
    return f"{path.parent.name}/{path.stem}"


def unpack(path):
    """Copy the stored folder to `r`, with the datasets that it may name. Returns its record."""
    shutil.copytree(path.with_suffix(""), "r")
    shutil.copytree(path.parent / "datasets", "datasets")
    return json.loads(path.read_text())


def numbers(value):
    if isinstance(value, dict):
        return [number for key in sorted(value) for number in numbers(value[key])]
    if isinstance(value, list):
        return [number for part in value for number in numbers(part)]
    return np.ravel(value).tolist()


def assert_acts_as_recorded(inputs, actions):
    for mode, expected in actions.items():
        policy = rltrain.load("r", trust=True)
        found = [policy.act(*each, deterministic=mode == "deterministic") for each in inputs]
        assert numbers(found) == pytest.approx(numbers(expected), **CLOSE), mode


def weights():
    return dict(rltrain.load("r", trust=True)._algorithm.state_dict())


@pytest.mark.parametrize("path", RUNS, ids=label)
def test_a_stored_run_acts_and_continues_as_recorded(path, cli):
    record = unpack(path)
    before = weights()
    assert digest(before) == summary("r")["weights_sha256"]
    assert_acts_as_recorded(record["inputs"], record["actions"])
    assert cli("eval r at=best").code == 0

    expected = record["continued"]
    result = cli(f"resume r {expected['change']}")
    assert result.code == 0 and "Continuing from step 32" in result.out and "new episodes" not in result.out
    for found, recorded in zip(rows("r")[-2:], expected["rows"], strict=True):
        assert {tag: found[tag] for tag in recorded} == pytest.approx(recorded, **CLOSE)
    change = torch.cat([(after - before[name]).flatten() for name, after in weights().items() if after.dim()])
    counts = [(after - before[name]).item() for name, after in weights().items() if not after.dim()]
    assert np.linalg.norm([change.norm(), *counts]) == pytest.approx(expected["distance"], **CLOSE)
    assert_acts_as_recorded(record["inputs"], expected["actions"])


@pytest.mark.parametrize("folder", FORMATS, ids=lambda path: path.name)
def test_a_stored_grid_continues(folder, cli, in_process):
    command = unpack(folder / "grid.json")["command"]
    result = cli(f"{command} run_dir=r")
    assert result.code == 0 and "0 skipped, 2 resumed, 0 started" in result.out
    unbroken = rltrain.train(*command.removeprefix("-m ").replace("seed=0,1", "seed=1").split())
    assert rows("r/seed-1")[-1]["eval/return"] == unbroken["eval_return"]


@pytest.mark.parametrize("folder", FORMATS, ids=lambda path: path.name)
def test_a_stored_search_continues(folder, cli, in_process):
    command = unpack(folder / "search.json")["command"]
    result = cli(f"{shlex.join(command.split())} run_dir=r")
    assert result.code == 0 and InProcess.ran == ["trial-002_seed-0"] and "3 trials finished" in result.out
