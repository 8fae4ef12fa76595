"""Hydra's flags, help and missing extras."""

import subprocess
import sys

import pytest

from rltrain.config.composer.sources import shipped_names


def test_hydras_flags(cli):
    assert {"seed: 0", "  gamma: 0.97", "  reseed_every: 2000"} <= set(cli("env=HalfCheetah --cfg job").out.split("\n"))
    assert "--shell-completion" in cli("--hydra-help").out
    assert "complete -o" in cli("-sc install=bash").out


def test_help_does_not_import_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "rltrain", "--help"], capture_output=True, text=True
    )
    assert "rltrain algo=ppo env=HalfCheetah" in done.stdout and "torch" not in done.stderr
    assert all(name in done.stdout.split() for name in shipped_names("algo"))


@pytest.mark.parametrize(
    ("module", "line", "extra"), [("mpe2", "env=simple_spread", "multiagent"), ("optuna", "-m search=ppo", "search")]
)
def test_a_missing_extra_names_its_install_command(module, line, extra, cli, monkeypatch):
    for name in [name for name in sys.modules if name.startswith(f"{module}.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install '.[{extra}]'" in cli(line).err
