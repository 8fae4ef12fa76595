import clean_start  # noqa: F401

# isort: split
import gc
import os
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from harness import STORED, InProcess

from rltrain.cli.main import dispatch
from rltrain.system.exit_codes import exit_code_of


def pytest_collection_finish():
    gc.freeze()  # or every collection of garbage walks all that the imports made


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, tmp_path_factory, monkeypatch):
    """Every test works in an empty folder, and its subprocesses can import the toy envs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # a run adds its folder, and hands the list on to its workers
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(Path(__file__).parent), str(STORED)]))
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path_factory.mktemp("minari")))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # no test cuts the power
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture
def cli(capsys):
    """Run a command line in this process."""

    def run(line):
        capsys.readouterr()
        code = exit_code_of(lambda: dispatch(shlex.split(line)))
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run


@pytest.fixture
def generate_code(monkeypatch):
    """Puts a function in Inductor's place. No program is then taken from the cache."""

    def replace(function):
        monkeypatch.setattr("rltrain.compile.program_cache.find_program", lambda _: None)
        monkeypatch.setattr("rltrain.compile.inductor.generate_code", function)

    return replace


@pytest.fixture
def only_tracing(generate_code):
    """Compiled functions run their traced graphs, which takes a fraction of the time that building them would."""
    generate_code(lambda graph, _: lambda tensors: graph(*tensors))


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr("rltrain.sweeps.sweep.Pool", InProcess)
