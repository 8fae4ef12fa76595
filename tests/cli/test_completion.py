"""What Tab offers."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("rltrain res", ["resume"]),
        ("rltrain eval runs/a epi", ["episodes="]),
        ("rltrain eval runs/a at=", ["at=best", "at=latest"]),
        ("rltrain resume runs/", ["runs/a/", "runs/b/"]),
        ("rltrain resume runs/a total", ["total_steps="]),
        ("rltrain algo=ppo run_dir=runs/b", ["run_dir=runs/b/"]),
        ("rltrain algo=ppo algo.epo", ["algo.epochs="]),
        ("rltrain algo=c51 preset=plain algo.atoms=", ["algo.atoms=51"]),
        ("rltrain algo=sac algo.gai", ["algo.gail="]),
        ("rltrain algo=sac algo.gail=true algo.use_m", ["algo.use_masks="]),
        ("rltrain eval.epi", ["eval.episodes="]),
        ("rltrain resume runs/a eval.epi", ["eval.episodes="]),
        ("rltrain algo=sa", ["algo=sac"]),
        ("rltrain list al", ["algos"]),
        ("rltrain algo=nonsense algo.", []),
    ],
)
def test_tab(line, offered, cli, monkeypatch):
    for name in "ab":
        Path("runs", name).mkdir(parents=True)
    monkeypatch.setenv("COMP_LINE", line)
    result = cli("-sc query=bash")
    assert (result.code, result.err, result.out.split()) == (0, "", offered)


def test_completing_an_algorithms_keys_does_not_import_torch():
    code = "import sys, rltrain.cli.train as cli; print(*cli.completions('rltrain algo.epo'), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["algo.epochs=", "False"]
