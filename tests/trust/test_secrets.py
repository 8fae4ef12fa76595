"""A value from an environment variable reaches the user's code, and nothing else."""

import csv
import gzip
import os
import traceback
import zipfile
from pathlib import Path

import pytest
import yaml
from harness import QUICK, SMALL, rows, settings, summary
from hydra.core.singleton import Singleton

import rltrain
from rltrain.config.compose import compose
from rltrain.runs.migrations.upgrade import Stored, upgrade
from rltrain.sweeps.search.winner import as_experiment
from rltrain.system.output import hiding_secrets
from rltrain.trust.secrets import revealed

CORE = "Zq7vXk29Lm"  # which every spelling of the made-up secrets has
TOKEN = f"{CORE}/a+b"
PIN = 918273645
PPO = f"{QUICK} {SMALL['ppo']} preset=plain env=guarded_code:Service env.backend=sync eval.max_steps=20"
EXPERIMENT = """
env:
  kwargs:
    token: ${oc.env:MY_TOKEN}
eval:
  kwargs:
    token: eval-${env.kwargs.token}
wrappers:
  signed:
    _target_: guarded_code:Signed
    url: https://${seed}:${env.kwargs.token}@host
callbacks:
  notifier:
    _target_: guarded_code:Notifier
    login: ${oc.decode:${oc.env:MY_LOGIN}}
"""
EVERYWHERE = f"{PPO} +experiment=secret.yaml"


@pytest.fixture(autouse=True)
def variables(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("MY_TOKEN", TOKEN)
    monkeypatch.setenv("MY_LOGIN", f"{{key: key{CORE}, pin: {PIN}}}")
    monkeypatch.setenv("RECEIVED", str(tmp_path_factory.mktemp("received") / "lines"))
    Path("secret.yaml").write_text(EXPERIMENT)


def received():
    path = Path(os.environ["RECEIVED"])
    lines = set(path.read_text().splitlines())
    path.unlink()
    return lines


def contents(path):
    data = path.read_bytes()
    yield data
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            yield from map(archive.read, archive.namelist())
    elif data.startswith(b"\x1f\x8b"):
        yield gzip.decompress(data)


def assert_no_leak(*printed):
    spellings = [CORE.encode(), CORE.encode().hex().encode(), CORE.encode("utf-16-le"), str(PIN).encode()]
    folders = ".", os.environ["MINARI_DATASETS_PATH"], os.environ["XDG_STATE_HOME"]
    found = {str(path): [*contents(path)] for each in folders for path in Path(each).rglob("*") if path.is_file()}
    found["the terminal"] = [text.encode() for text in printed]
    assert [name for name, parts in found.items() if any(each in part for each in spellings for part in parts)] == []


def succeed(cli, *lines):
    results = [cli(line) for line in lines]
    assert [result.code for result in results] == [0] * len(lines), [result.err for result in results]
    return "".join(result.out + result.err for result in results)


def test_secrets_reach_the_code_and_no_file_and_a_resume_takes_new_values(cli, monkeypatch):
    line = f"{EVERYWHERE} seed=4 total_steps=64"
    printed = succeed(cli, f"{line} run_dir=whole")
    login = {"key": f"key{CORE}", "pin": PIN}
    assert received() == {
        f"env {TOKEN!r}",
        f"env 'eval-{TOKEN}'",
        f"wrapper 'https://4:{TOKEN}@host'",
        f"callback {(login, f'key{CORE}'.encode(), {f'key{CORE}': 4})}",
    }
    stored = yaml.safe_load(Path("whole/config.yaml").read_text())
    assert stored["env"]["kwargs"] == {"token": "${oc.env:MY_TOKEN}"}
    assert stored["wrappers"]["signed"]["url"] == "https://4:${oc.env:MY_TOKEN}@host"
    assert "connecting with ${oc.env:MY_TOKEN}" in printed

    assert cli(f"{line} run_dir=parts stop_at_step=32").code == 75
    received()
    monkeypatch.setenv("MY_TOKEN", f"new{CORE}")
    monkeypatch.setenv("MY_LOGIN", f"{{key: other{CORE}, pin: 1{PIN}}}")
    resumed = succeed(cli, "resume parts")
    assert "MY_TOKEN has another value" in resumed and "MY_LOGIN has another value" in resumed
    login = {"key": f"other{CORE}", "pin": 1_918_273_645}
    assert received() >= {
        f"env 'new{CORE}'",
        f"state 'Bearer new{CORE}'",
        f"callback {(login, f'other{CORE}'.encode(), {f'other{CORE}': 4})}",
    }
    assert summary("parts")["weights_sha256"] == summary("whole")["weights_sha256"]
    assert summary("parts")["inexact_resumes"] == []
    assert summary("parts")["changed_variables"] == [{"step": 32, "variable": f"MY_{x}"} for x in ("LOGIN", "TOKEN")]

    printed += succeed(cli, "eval parts record=toy/secret", "status .", f"{line} --cfg job --resolve")
    printed += succeed(cli, "+experiment=whole/config.yaml run_dir=again total_steps=16")
    assert f"wrapper 'https://4:new{CORE}@host'" in received()
    assert_no_leak(printed, resumed)

    monkeypatch.delenv("MY_TOKEN")
    missing = cli("eval parts").err
    assert "the variable MY_TOKEN is not set" in missing and "The variable MY_TOKEN" not in missing
    assert rltrain.load("parts").act([0, 0, 0, 0]) in (0, 1)


@pytest.mark.parametrize(("fails", "backend"), [("start", "sync"), ("step", "sync"), ("step", "async")])
def test_an_error_that_quotes_a_secret_shows_the_interpolation(fails, backend, capfd):
    line = f"{EVERYWHERE} env.kwargs.fails={fails} env.backend={backend} env.num_envs=1 total_steps=16 run_dir=r"
    with pytest.raises((ValueError, RuntimeError), match=r"refused.*\$\{oc\.env:MY_TOKEN\}") as caught:
        rltrain.train(*line.split())
    assert_no_leak("".join(traceback.format_exception(caught.value)), *capfd.readouterr())


def test_a_networks_secret_is_not_in_its_checkpoint(cli):
    line = f"{PPO} network=guarded_code:Licensed network.kwargs.licence=${{oc.env:MY_TOKEN}} total_steps=16 run_dir=r"
    printed = succeed(cli, line, "resume r total_steps=32", "eval r")
    assert f"network {TOKEN!r}" in received() and "not bit-exact" not in printed
    modules = rltrain.load("r", trust=True)._algorithm.modules()
    assert {module.licence for module in modules if hasattr(module, "licence")} == {TOKEN}
    assert_no_leak(printed)


@pytest.mark.slow
def test_no_secret_is_in_a_sweep_a_search_a_tracker_a_report_or_an_export(cli, monkeypatch, tmp_path):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    offline |= dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), str(tmp_path / "home"))
    for name, value in (offline | {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}).items():
        monkeypatch.setenv(name, value)
    grid = cli(f"-m {EVERYWHERE} total_steps=16 env.kwargs.fails=null,step log.trackers=[wandb,mlflow] run_dir=grid")
    assert grid.code == 1 and "${oc.env:MY_TOKEN}" in summary("grid/fails-step")["error"]
    search = f"-m {EVERYWHERE} total_steps=16 algo.lr=interval(1e-4,1e-3) search.trials=1 search.seeds=1 run_dir=search"
    printed = succeed(cli, search, "report grid search", "export grid/fails-null")
    assert "token: ${oc.env:MY_TOKEN}" in Path("search/best.yaml").read_text()
    assert b"${oc.env:MY_TOKEN}" in Path("grid/fails-null/policy.onnx").read_bytes()
    assert b"${oc.env:MY_TOKEN}" in Path("mlflow.db").read_bytes()
    assert all(b"${oc.env:MY_TOKEN}" in file.read_bytes() for file in [*Path("grid").rglob("*.wandb")] or [Path()])
    assert_no_leak(printed, grid.out, grid.err)


def test_ordinary_settings_are_stored_as_values_and_an_arguments_value_splits_groups(cli, monkeypatch):
    monkeypatch.setattr("rltrain.cli.report._save_curves", lambda *_: {})
    monkeypatch.setenv("RATE", "0.002")
    line = f"{PPO} total_steps=16 seed=${{oc.env:TASK}} algo.lr=${{oc.env:RATE}} run_dir=runs/${{oc.env:JOB}}"
    for job, (task, force) in enumerate([(0, 5), (1, 5), (0, 20)]):
        for name, value in {"JOB": job, "TASK": task, "FORCE": force}.items():
            monkeypatch.setenv(name, str(value))
        succeed(cli, f"{line} env.kwargs.force=${{oc.decode:${{oc.env:FORCE}}}}")
    succeed(cli, f"{PPO} total_steps=16 algo.lr=0.002 env.kwargs.force=20 run_dir=plain", "report runs")
    assert summary("runs/2")["weights_sha256"] == summary("plain")["weights_sha256"]
    rows = csv.DictReader(Path("report/runs.csv").read_text(encoding="utf-8-sig").splitlines())
    groups = {row["run"]: row["settings"] for row in rows}
    assert groups["runs/0"] == groups["runs/1"] != groups["runs/2"]

    for name in ("JOB", "TASK", "RATE"):
        monkeypatch.delenv(name)
    assert "warning: The variable" not in succeed(cli, "resume runs/2 total_steps=32")


@pytest.mark.parametrize(
    ("written", "stored", "value"),
    [
        ("${oc.env:NOT_SET,plain}", "${oc.env:NOT_SET,plain}", "plain"),
        ("${oc.env:NOT_SET,null}", "${oc.env:NOT_SET,null}", None),
        ("${oc.env:NOT_SET,${oc.env:A}}", "${oc.env:NOT_SET,${oc.env:A}}", "17"),
        ("${oc.env:NOT_SET,'it\\'s ${seed}'}", "${oc.env:NOT_SET,'it\\'s 0'}", "it's 0"),
        ("${oc.decode:'[${oc.env:A},${seed}]'}", "${oc.decode:'[${oc.env:A},0]'}", [17, 0]),
        ("${oc.select:env.kwargs.other,x}", "${oc.env:A}", "17"),
        ("\\${seed}\\\\${.other}", "\\${seed}\\\\${oc.env:A}", "${seed}\\17"),
        ("\\${oc.env:A}", "\\${oc.env:A}", "${oc.env:A}"),
    ],
)
def test_an_argument_is_stored_as_an_interpolation_that_stands_alone(written, stored, value, monkeypatch):
    monkeypatch.setenv("A", "17")
    Path("e.yaml").write_text(yaml.safe_dump({"env": {"kwargs": {"x": written, "other": "${oc.env:A}"}}}))
    request = compose(["+experiment=e.yaml"])
    assert request.settings.env.kwargs["x"] == stored
    with hiding_secrets():
        assert revealed(stored, "x") == value
    Path("again.yaml").write_text(as_experiment(request.settings, request.explicit_keys))
    assert settings("+experiment=again.yaml").env.kwargs == request.settings.env.kwargs


def test_one_variable_can_hold_all_the_arguments():
    kwargs = settings("env.kwargs=${oc.decode:${oc.env:MY_LOGIN}}").env.kwargs
    assert CORE not in repr(kwargs)
    with hiding_secrets():
        assert revealed(kwargs, "env.kwargs") == {"key": f"key{CORE}", "pin": PIN}


def test_a_variable_that_an_ordinary_setting_reads_is_no_secret(monkeypatch):
    monkeypatch.setenv("TASK", "3")
    found = settings("seed=${oc.env:TASK} env.kwargs.a=${seed} wrappers.frame_stack.frames=${oc.env:TASK}")
    assert (found.seed, found.env.kwargs, found.wrappers["frame_stack"]["frames"]) == (3, {"a": "3"}, 3)


def test_a_launchers_job_keeps_the_interpolation_too():
    Singleton.set_state(Singleton.get_state())  # as the job does, which gives it other resolvers
    assert settings("env.kwargs.token=${oc.env:MY_TOKEN}").env.kwargs == {"token": "${oc.env:MY_TOKEN}"}


def test_the_text_of_an_earlier_format_stays_literal():
    config = {"env": {"kwargs": {"a": ["${oc.env:MY_TOKEN}"], "b": "${seed}"}}}
    upgrade(Stored(config), 2)
    assert revealed(config["env"]["kwargs"], "env.kwargs") == {"a": ["${oc.env:MY_TOKEN}"], "b": "${seed}"}


@pytest.mark.parametrize(
    "line",
    [
        "run_dir=t_${env.kwargs.token}",
        "hydra.run.dir=t_${eval.kwargs.token}",
        "hydra.job.name=${wrappers.signed.url}",
        "run_dir=${callbacks.notifier.login}",
        "-m hydra.sweep.dir=${env.kwargs.token}",
        "-m hydra.sweep.dir=s hydra.sweep.subdir=t_${env.kwargs.token}",
    ],
)
def test_a_secret_names_no_folder(line, cli):
    result = cli(f"{EVERYWHERE} total_steps=16 {line}")
    assert result.code == 2 and "may be a secret" in result.err and os.listdir() == ["secret.yaml"]


def test_a_sweep_compares_variables_as_its_jobs_see_them(cli, monkeypatch):
    monkeypatch.setenv("SOURCE", "first")
    line = (
        f"-m {PPO} total_steps=16 hydra.job.env_set.TOK=${{oc.env:SOURCE}} env.kwargs.token=${{oc.env:TOK}} run_dir=s"
    )
    assert "The variable" not in succeed(cli, line, line)
    monkeypatch.setenv("SOURCE", "second")
    assert "The variable TOK has another value" in succeed(cli, line)


def test_a_variable_that_has_gone_is_named_if_it_has_a_default(cli, monkeypatch):
    succeed(cli, f"{PPO} total_steps=16 env.kwargs.token=${{oc.env:MY_TOKEN,none}} run_dir=r")
    monkeypatch.delenv("MY_TOKEN")
    assert "MY_TOKEN is not set now, but it was set when" in succeed(cli, "eval r")


def pause_and_raise_pay(cli, monkeypatch, line):
    monkeypatch.setenv("PAY", "1")
    assert cli(f"{PPO} {line} total_steps=256 log.every=128 stop_at_step=128 run_dir=r").code == 75
    monkeypatch.setenv("PAY", "5")
    monkeypatch.setenv("XDG_STATE_HOME", os.path.abspath("another_home"))
    return cli("resume r trust=true")


def test_a_changed_variable_is_used_and_recorded(cli, monkeypatch):
    line = "env=guarded_code:Paying env.kwargs.pay=${oc.env:PAY} callbacks.c._target_=guarded_code:Level"
    assert pause_and_raise_pay(cli, monkeypatch, f"{line} callbacks.c.level=${{oc.env:PAY}}").code == 0
    assert "level 5.0" in received() and rows("r")[-1]["episode/return"] > 3 * rows("r")[-1]["episode/length"]
    assert "the variable PAY has changed" in summary("r")["inexact_resumes"][0]["reason"]
    succeed(cli, "resume r total_steps=272")
    assert summary("r")["changed_variables"] == [{"step": 128, "variable": "PAY"}]


@pytest.mark.parametrize(
    ("line", "key"),
    [
        ("env=guarded_code:KeepsPay", "env.kwargs.pay"),
        ("callbacks.c._target_=guarded_code:Level callbacks.c.as_tensor=true", "callbacks.c.level"),
    ],
)
def test_a_changed_variable_is_refused_where_saved_state_would_undo_it(line, key, cli, monkeypatch):
    result = pause_and_raise_pay(cli, monkeypatch, f"{line} {key}=${{oc.env:PAY}}")
    assert result.code == 2 and f"resume RUN {key}=VALUE" in result.err
    monkeypatch.setenv("PAY", "1")
    succeed(cli, f"resume r {key}=5")
    last = rows("r")[-1]
    assert last["episode/return"] == 5 * last["episode/length"] if "pay" in key else "level 5.0" in received()


def test_a_secret_that_is_passed_by_value_is_stored_as_its_variable(cli, monkeypatch, in_process):
    line = f"{PPO} total_steps=16"
    rltrain.train(*line.split(), "run_dir=python", config={"env": {"kwargs": {"token": TOKEN}}})
    search = "algo.lr=interval(1e-4,1e-3) search.trials=1 search.seeds=1"
    folders = "hydra.sweep.dir=grid hydra.sweep.subdir=${hydra.job.override_dirname}"
    printed = succeed(
        cli,
        f"-m {line} env.kwargs.token={TOKEN} {search} run_dir=search",
        f"-m {line} env.kwargs.token={TOKEN},null run_dir=swept",
        f"-m {line} env.kwargs={{token:{TOKEN}}} {folders} hydra.job.config.override_dirname.exclude_keys=[env,algo]",
        f"{line} run_dir=later",
        f"resume later total_steps=32 env.kwargs.token={TOKEN}",
    )
    assert f"env {TOKEN!r}" in received() and "stores the value" not in printed
    assert_no_leak(printed, *map(str, Path().rglob("*")))
    assert "stores the value of env.kwargs.token." in succeed(cli, f"{line} env.kwargs.token=unheard-of run_dir=bare")

    monkeypatch.setenv("CODE", str(PIN))
    monkeypatch.setenv("SHORT", "x")
    kwargs = settings(f"env.kwargs={{db:{{password:{PIN}}},max_tokens:{PIN},secret:x}}").env.kwargs
    assert kwargs == {"db": {"password": "${oc.decode:${oc.env:CODE}}"}, "max_tokens": PIN, "secret": "x"}


def test_a_secrets_checksum_needs_the_users_key_and_raises_no_alarm_without_it(cli, monkeypatch):
    monkeypatch.setattr("rltrain.cli.report._save_curves", lambda *_: {})
    line = f"{PPO} total_steps=16 env.kwargs.token=${{oc.env:MY_TOKEN}}"
    succeed(cli, f"{line} run_dir=runs/mine")
    monkeypatch.setenv("XDG_STATE_HOME", os.path.abspath("another_home"))
    printed = succeed(cli, f"{line} seed=1 run_dir=runs/theirs", "eval runs/mine", "report runs")
    mine, theirs = (summary(f"runs/{name}")["variables"]["$MY_TOKEN"] for name in ("mine", "theirs"))
    assert mine[-6:] != theirs[-6:] and "MY_TOKEN@" not in printed and "The variable" not in printed
    monkeypatch.setenv("MY_TOKEN", "another")
    assert "MY_TOKEN@" in succeed(cli, f"{line} seed=2 run_dir=runs/third", "report runs")
