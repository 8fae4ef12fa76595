"""Hydra's own keys and flags: each has its effect or is refused, wherever it is given."""

import logging
import os
import shlex
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import Path

import pytest
import yaml
from harness import QUICK, SMALL, settings, summary
from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig

import rltrain
from rltrain.config.compose import compose
from rltrain.config.keys import assign
from rltrain.config.overrides import spell
from rltrain.errors import InputError

TINY = f"{QUICK} {SMALL['a2c']} env=toy_envs:Counter env.backend=sync total_steps=16"
DIRNAME = {"hydra.run.dir": "${hydra.job.override_dirname}"}
NAMING = "hydra.job.config.override_dirname"

# What to set beside `seed=3 jobs=2 total_steps=9`, and the folder that shows its effect.
EFFECTS = {
    "mode": ({"hydra.mode": "RUN", "hydra.sweeper.params": {"seed": "0,1"}, "hydra.run.dir": "one"}, "one"),
    "run.dir": ({"hydra.run.dir": "out/${algo.name}/${seed}_${hydra.job.num}"}, "out/ppo/3_0"),
    "job.name": ({"hydra.job.name": "walk", "hydra.run.dir": "${hydra.job.name}"}, "walk"),
    "job.env_set": ({"hydra.job.env_set": {"SITE": "s${seed}"}, "hydra.run.dir": "${oc.env:SITE}"}, "s3"),
    "job.env_copy": ({"hydra.job.env_copy": ["COPIED"], "hydra.run.dir": "${hydra.job.env_set.COPIED}"}, "original"),
    "job.config.override_dirname.kv_sep": (DIRNAME | {f"{NAMING}.kv_sep": "-"}, "seed-3,total_steps-9"),
    "job.config.override_dirname.item_sep": (DIRNAME | {f"{NAMING}.item_sep": "/"}, "seed=3/total_steps=9"),
    "job.config.override_dirname.exclude_keys": (DIRNAME | {f"{NAMING}.exclude_keys": ["seed"]}, "total_steps=9"),
}
# A value, and a part of the reason. tests/sweeps/test_hydra_sweeps.py has the effects of a sweep's keys.
REFUSALS = {
    "searchpath": (["file://nowhere"], "searchpath"),
    "sweeper": ({"params": {"seed": "0,1"}}, "Add -m"),
    "launcher": ({"nodes": 2}, "launcher|nodes"),
    "job.chdir": (True, "working folder"),
    "output_subdir": (".hydra", "config.yaml"),
    "verbose": (True, "train.log"),
    "job_logging": ({"root": {"level": "DEBUG"}}, "train.log"),
    "hydra_logging": ({"root": {"level": "DEBUG"}}, "train.log"),
    "callbacks": ({"mine": {"_target_": "mine.Hook"}}, r"callbacks.NAME"),
    "help": ({"app_name": "mine"}, "help cannot"),
    "hydra_help": ({"template": "mine"}, "help cannot"),
    "overrides": ({"task": ["seed=1"]}, "only be read"),
    "runtime": ({"output_dir": "mine"}, "only be read"),
    "job.id": ("7", "only be read"),
    "job.num": (7, "only be read"),
    "job.override_dirname": ("mine", "only be read"),
    "job.config_name": ("mine", "only be read"),
}
OF_SWEEPS = {"sweep.dir", "sweep.subdir"}
WAYS = ("command", "experiment", "python")


def given(way, values, arguments=()):
    nested = {}
    for key, value in values.items():
        assign(nested, key, value)
    if way == "python":
        return compose(list(arguments), nested)
    if way == "experiment":
        Path("mine.yaml").write_text(yaml.safe_dump(nested))
        return compose([*arguments, "+experiment=mine.yaml"])
    return compose([*arguments, *(f"++{key}={spell(value)}".replace("\\$", "$") for key, value in values.items())])


def test_the_tables_cover_every_key_of_hydras_config():
    def keys(node, prefix):
        for field in fields(node):
            key, value = prefix + field.name, getattr(node, field.name)
            yield from keys(value, f"{key}.") if is_dataclass(value) and key not in REFUSALS else [key]

    assert set(keys(HydraConf(), "")) - {"defaults"} == {*EFFECTS, *REFUSALS, *OF_SWEEPS}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("key", EFFECTS)
def test_a_key_has_its_effect(key, way, monkeypatch):
    monkeypatch.setenv("COPIED", "original")
    values, folder = EFFECTS[key]
    run_dir = given(way, values, ["seed=3", "jobs=2", "total_steps=9"]).settings.run_dir
    for choice in ("+experiment=mine.yaml", "+experiment-mine.yaml"):  # which override_dirname lists first
        run_dir = run_dir.removeprefix(choice).lstrip(",/")
    assert run_dir == folder and not HydraConfig.initialized()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("key", REFUSALS)
def test_a_key_is_refused_with_the_reason(key, way):
    value, reason = REFUSALS[key]
    with pytest.raises(InputError, match=reason):
        given(way, {f"hydra.{key}": value})


def test_values_that_ask_for_what_rltrain_does_anyway_are_accepted():
    line = "hydra.job.chdir=false hydra.output_subdir=null hydra.verbose=false hydra/job_logging=none"
    assert settings(f"{line} hydra/hydra_logging=disabled hydra/launcher=basic hydra/sweeper=basic") == settings("")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("hydra/job_logging=stdout", "train.log"),
        ("hydra/hydra_logging=default", "train.log"),
        ("-m hydra/sweeper=optuna", "search.trials"),
        ("hydra/launcher=submitit_local", "Add -m"),
        ("hydra.sweep.dir=out", "Add -m"),
        ("hydra.sweeper.max_batch_size=2", "Add -m"),
        ("-m hydra.sweeper.max_batch_size=0", "at least 1"),
        ("-m hydra.job.name=a,b", "cannot be swept"),
        ("-m hydra.mode=RUN", "Drop one"),
        ("~hydra.run.dir", "cannot be removed"),
        ("+hydra.job.nmae=a", "nmae"),
        ("hydra.job.env_copy=[NOT_SET_ANYWHERE]", "NOT_SET_ANYWHERE, which is not set"),
        ("-m seed='tag(fast,choice(0,1))'", "tag fast has no effect"),
        ("algo@other=sac", "Leave out @other"),
        ("~eval.episodes", "eval.episodes"),
        ("env.kwargs.length=2 ~env.kwargs.length=3", "another value"),
        ("env.kwargs.place=${hydra:runtime.output_dir}", "Set run_dir"),
        ("env.kwargs.place=${hydra:job.nmae}", "has no value"),
        ("hydra.run.dir=${nothing}", "nothing"),
        ("--resolve", "Add --cfg"),
        ("--cfg job --info all", "only one of"),
    ],
)
def test_a_command_is_refused_with_the_reason(line, message, cli):
    result = cli(f"{line} total_steps=1")
    assert result.code == 2 and message in result.err and not list(Path().iterdir())


def test_a_run_from_python_gets_its_folder_and_variables_and_gives_them_back(monkeypatch):
    monkeypatch.setenv("SITE", "far")
    seen = []
    config = {"hydra": {"run": {"dir": "out/${seed}"}, "job": {"env_set": {"SITE": "${oc.env:SITE} north"}}}}
    result = rltrain.train(*TINY.split(), "seed=4", config=config, callback=lambda row: seen.append(os.getenv("SITE")))
    assert result["run_dir"] == "out/4" and set(seen) == {"far north"} and os.environ["SITE"] == "far"
    with pytest.raises(ValueError, match="mode=RUN"):
        rltrain.train(*TINY.split(), config={"hydra": {"mode": "MULTIRUN"}})


def test_the_command_line_chooses_the_folder_over_a_file_by_either_key(cli):
    Path("mine.yaml").write_text("hydra: {run: {dir: filed}}")
    Path("other.yaml").write_text("run_dir: filed")
    assert settings("+experiment=mine run_dir=typed").run_dir == "typed"
    assert settings("+experiment=other hydra.run.dir=typed").run_dir == "typed"
    assert settings("+experiment=mine run_dir=${hydra:runtime.output_dir}/in").run_dir == "filed/in"
    assert settings("+experiment=./mine.yaml run_dir=${hydra:runtime.choices.experiment}").run_dir == "mine"
    assert settings("hydra.job.name=walk").run_dir.startswith("runs/walk_2")
    place = settings("+experiment=mine env.kwargs.place=${hydra:runtime.output_dir}").env.kwargs["place"]
    assert place == str(Path("filed").absolute())
    assert cli(f"{TINY} +experiment=mine").code == 0 and summary("filed")["steps"] == 16
    assert {path.name for path in Path().iterdir()} == {"mine.yaml", "other.yaml", "filed"}


def test_a_variable_among_the_overrides_does_not_reach_the_folders_name(monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    line = "env.kwargs.token=${oc.env:TOKEN} run_dir=${hydra.job.override_dirname}"
    assert settings(line).run_dir == "env.kwargs.token={oc.env:TOKEN}"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def shown(cli, line):
    result = cli(f"{line} --cfg job --resolve")
    assert result.code == 0, result.err
    return yaml.safe_load(result.out)


def test_self_decides_whether_an_experiment_or_its_base_wins():
    write(
        {
            "experiment/base.yaml": "# @package _global_\ndefaults: [override /algo: sac]\nseed: 1",
            "experiment/last.yaml": "# @package _global_\ndefaults: [base, _self_]\nseed: 2",
            "experiment/first.yaml": "# @package _global_\ndefaults: [_self_, base]\nseed: 2",
            "more.yaml": "seed: 5\nhydra:",
        }
    )
    assert [settings(f"+experiment={name}").seed for name in ("last", "first", "[last,more.yaml]")] == [2, 1, 5]
    assert settings("+experiment=first").algo["name"] == "sac"


@pytest.mark.parametrize("flag", ["--config-dir", "--config-path"])
@pytest.mark.parametrize(
    "defaults", ["[]", "[_self_, override algo: a2c]", "[train, _self_, experiment: null, override algo: a2c]"]
)
def test_a_primary_config_with_a_search_path_and_an_experiment(flag, defaults, cli):
    write(
        {
            "mine/main.yaml": f"defaults: {defaults}\nseed: 4\ntotal_steps: 7\nhydra: {{searchpath: ['file://lab']}}",
            "lab/env/Bench.yaml": "id: toy_envs:Counter",
            "lab/experiment/long.yaml": "total_steps: 70",
        }
    )
    job = shown(cli, f"{flag} mine --config-name main env=Bench +experiment=long")
    assert (job["seed"], job["total_steps"], job["env"]["id"]) == (4, 70, "toy_envs:Counter")
    assert job["algo"]["name"] == ("a2c" if "a2c" in defaults else "ppo")


def test_cfg_and_info_show_what_would_run(cli, monkeypatch, request):
    monkeypatch.setattr(logging.root, "handlers", [])  # Hydra adds one to print --info
    request.addfinalizer(partial(logging.root.setLevel, logging.root.level))
    write({"my files/a.yaml": "env: Hopper\nhydra: {mode: MULTIRUN, sweeper: {params: {seed: '5,6'}}}"})
    line = shlex.quote("+experiment=my files/a.yaml")
    assert shown(cli, f"{line} hydra.sweep.dir=out/${{env.name}}")["run_dir"] == "out/Hopper"
    assert cli(f"{line} --cfg job --package seed").out == "5\n"
    assert cli(f"{line} --cfg hydra --package hydra.mode").out == "MULTIRUN\n"
    assert yaml.safe_load(cli("run_dir=r --cfg all --resolve").out)["hydra"]["run"] == {"dir": "r"}
    assert f"preset/{settings('env=Hopper').preset}" in cli(f"{line} --info defaults").out
    assert not HydraConfig.initialized()
