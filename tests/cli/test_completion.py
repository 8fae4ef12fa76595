"""What Tab offers."""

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
