"""What reaches the env is what the user wrote, in every command."""

import math
import shlex
from pathlib import Path

import pytest
from harness import QUICK, SMALL, settings, summary, train
from toy_envs import Told

from rltrain.config.keys import identical
from rltrain.errors import InputError

WRITTEN = """
env:
  id: toy_envs:Told
  kwargs:
    bonus: {0: 1.0, 1: 2.0, true_: {null: 3, 2.5: x}}
    by_file: {a.txt: 1}
    arm.length: 2
    missing: .nan
    label: '1e3'
    rate: 1e3
    price: '\\${HOME} café'
    nothing: {}
"""
MEANT = {
    "bonus": {0: 1.0, 1: 2.0, "true_": {None: 3, 2.5: "x"}},
    "by_file": {"a.txt": 1},
    "arm.length": 2,
    "missing": math.nan,
    "label": "1e3",
    "rate": 1000.0,
    "price": "${HOME} café",
    "nothing": {},
}
LINE = f"{QUICK} {SMALL['a2c']} env.backend=sync total_steps=32 +experiment=mine.yaml"


@pytest.fixture
def told(monkeypatch):
    Path("mine.yaml").write_text(WRITTEN, encoding="utf-8")
    monkeypatch.setattr(Told, "heard", [])
    return Told.heard


def test_every_command_gives_the_env_the_same_values(told, cli, in_process):
    for command in (
        f"{LINE} stop_at_step=16 run_dir=r",
        f"{LINE} stop_at_step=16 run_dir=r",
        "resume r",
        "eval r",
        "+experiment=r/config.yaml run_dir=again",
        f"check {LINE}",
        f"-m {LINE} seed=0,1 run_dir=grid",
        f"-m {LINE} algo.lr={shlex.quote('interval(0.1,0.2)')} search.trials=1 search.seeds=1 run_dir=search",
        "+experiment=search/best.yaml",
    ):
        told.clear()
        result = cli(command)
        assert result.code in (0, 75), (command, result.err)
        assert told and all(identical(each, MEANT) for each in told), command
    assert "2 skipped" in cli(f"-m {LINE} seed=0,1 run_dir=grid").out


def test_the_printed_config_reads_back_the_same(told, cli):
    Path("printed.yaml").write_text(cli(f"{LINE} --cfg job").out, encoding="utf-8")
    assert identical(settings("+experiment=printed.yaml").env.kwargs, MEANT)


@pytest.mark.slow
def test_a_job_in_a_process_of_its_own_gets_them_too(told, cli):
    assert cli(f"-m {LINE} run_dir=grid").code == 0
    assert summary("grid/run")["eval_return"] == len(repr(MEANT))


def test_one_entry_is_changed_by_its_own_key(told, cli):
    kwargs = settings(f"{LINE} env.kwargs.bonus.1=5 ~env.kwargs.label env.kwargs.by_file.a.txt=2").env.kwargs
    assert kwargs["bonus"] == MEANT["bonus"] | {1: 5} and kwargs["by_file"] == {"a.txt": 2} and "label" not in kwargs
    train(f"{LINE} run_dir=r")
    cli("eval r env.kwargs.bonus.0=7")
    assert told[-1]["bonus"] == MEANT["bonus"] | {0: 7}
    with pytest.raises(InputError, match=r"no env\.kwargs\.lable to remove"):
        settings(f"{LINE} ~env.kwargs.lable")


@pytest.mark.parametrize(("old", "new"), [("1: 2.0", "1: 3.0"), ("a.txt: 1", "a.txt: true"), ("'1e3'", "1e3")])
def test_an_edit_is_not_ignored(old, new, told):
    train(f"{LINE} stop_at_step=16 run_dir=r")
    Path("mine.yaml").write_text(WRITTEN.replace(old, new), encoding="utf-8")
    with pytest.raises(InputError, match="in this run, not "):
        train(f"{LINE} run_dir=r")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("café", "café"),
        ("[é,1]", ["é", 1]),
        ("{0:ü,1:.nan}", {0: "ü", 1: math.nan}),
        ("-.inf", -math.inf),
        ("'1e3'", "1e3"),
        ("${seed}", 0),
    ],
)
def test_values_on_the_command_line(typed, meant):
    assert identical(settings(f"env=toy_envs:Told +env.kwargs.value={typed}").env.kwargs, {"value": meant})


def test_a_heading_with_nothing_under_it_sets_nothing():
    Path("mine.yaml").write_text("env:\n  id: toy_envs:Told\n  kwargs:\neval:\n")
    assert settings("+experiment=mine.yaml").env.kwargs == {}


@pytest.mark.parametrize("depth", [40, 600])
def test_deep_nesting_names_the_limit(depth):
    nested = "[" * depth + "]" * depth
    Path("mine.yaml").write_text(f"env: {{kwargs: {{x: {nested}}}}}")
    for line in ("+experiment=mine.yaml", f"env.kwargs.x={nested}"):
        with pytest.raises(InputError, match="32 levels"):
            settings(line)
