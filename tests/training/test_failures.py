"""Whatever goes wrong, the training so far is kept, and the command that is printed works."""

import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from harness import COMMAND, QUICK, SMALL, Forked, rows, summary, train, wait_until

from rltrain.errors import RunError
from rltrain.resume.snapshot import Snapshots
from rltrain.system.signals import ECHO_SECONDS

TROUBLED = f"{SMALL['a2c']} env=stateful_envs:Troubled env.backend=sync total_steps=64 log.every=16"
REPLAY = f"{SMALL['td3']} env=Pendulum eval.max_steps=5 checkpoint.every=32"


def printed_command(text):
    return text.strip().rpartition("rltrain ")[2]


def trouble_after(step):
    return lambda row: Path("trouble").touch() if row["step"] == step else None


@pytest.fixture
def troubled_evaluation(monkeypatch):
    """The file appears as the run is saved for its last evaluation."""
    save = Snapshots.save
    monkeypatch.setattr(Snapshots, "save", lambda *arguments: (save(*arguments), Path("trouble").touch()))
    return lambda: (monkeypatch.setattr(Snapshots, "save", save), Path("trouble").unlink())


@pytest.mark.parametrize(("trouble", "code"), [("raise", 1), ("signal", 143)])
def test_only_a_last_evaluation_that_did_not_end_is_done_again(trouble, code, cli, troubled_evaluation):
    result = cli(f"{QUICK} {TROUBLED} env.kwargs.trouble={trouble} run_dir=r")
    assert result.code == code
    troubled_evaluation()
    assert "Continuing from step 64." in cli(printed_command(result.err or result.out)).out
    whole = train(f"{TROUBLED} run_dir=whole")
    assert all(summary("r")[key] == whole[key] for key in ("status", "weights_sha256", "eval_return"))
    assert [row["step"] for row in rows("r")] == [16, 32, 48, 64]


def test_an_error_in_a_row_function_saves_first_and_the_run_resumes_exactly():
    with pytest.raises(ZeroDivisionError):
        train(f"{TROUBLED} run_dir=r", callback=lambda row: 1 / (row["step"] - 32))
    assert Path("r/checkpoints/step_0000000032.safetensors").exists()
    assert train(f"{TROUBLED} run_dir=r")["inexact_resumes"] == []


def test_an_env_that_calls_exit_is_named():
    with pytest.raises(RunError, match=r"(?s)env 0 raised.*stateful_envs.py.*sys.exit\(\)"):
        train(f"{TROUBLED} env.kwargs.trouble=exit run_dir=r", callback=trouble_after(16))
    assert summary("r")["status"] == "failed"


def test_a_hang_up_is_ignored_under_nohup():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert train(TROUBLED, callback=lambda row: signal.raise_signal(signal.SIGHUP))["status"] == "finished"
    finally:
        signal.signal(signal.SIGHUP, before)


def hung(backend):
    process = Forked(f"{QUICK} {TROUBLED} env.kwargs.trouble=hang env.backend={backend} total_steps=1e9 run_dir=r")
    wait_until(lambda: summary("r").get("steps"))
    Path("trouble").touch()
    wait_until(lambda: Path("hanging").exists() and Path("hanging").read_text())
    return process, int(Path("hanging").read_text())


def test_a_repeated_signal_leaves_a_hung_env():
    process, _ = hung("sync")
    os.kill(process.pid, signal.SIGTERM)
    time.sleep(2 * ECHO_SECONDS)
    os.kill(process.pid, signal.SIGTERM)
    code, output = process.wait()
    assert code == 143 and "interrupted" in output


def test_a_hung_worker_does_not_outlive_a_killed_trainer():
    process, pid = hung("async")
    worker = psutil.Process(pid)
    os.kill(process.pid, signal.SIGKILL)
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def test_a_diverged_run_prints_a_command_that_trains(cli):
    result = cli(f"{QUICK} {REPLAY} algo.lr=1e15 algo.warmup_steps=40 total_steps=96 run_dir=r")
    assert result.code == 1 and Path("r/checkpoints/step_0000000032.safetensors").exists()
    assert cli(printed_command(result.err)).code == 0 and summary("r_2")["steps"] == 96


def test_a_run_that_failed_with_nothing_saved_gives_way_to_the_corrected_command(cli):
    Path("trouble").touch()
    line = f"{QUICK} {TROUBLED} run_dir=r"
    assert cli(f"{line} env.kwargs.trouble=raise").code == 1
    assert cli(f"{line} env.kwargs.trouble=none").code == 0 and summary("r")["status"] == "finished"


def test_a_budget_below_where_the_run_stands_is_refused(cli):
    train(f"{TROUBLED} stop_at_step=32 run_dir=r")
    before = Path("r/config.yaml").read_text()
    result = cli("resume r total_steps=16")
    assert result.code == 2 and "give total_steps=32" in result.err
    assert Path("r/config.yaml").read_text() == before and summary("r")["status"] == "stopped"


def test_a_finished_run_whose_last_checkpoint_is_cut_short_gets_it_back(cli):
    whole = train(f"{TROUBLED} checkpoint.every=32 run_dir=r")
    os.truncate("r/checkpoints/step_0000000064.safetensors", 100)
    assert "Continuing from step 32." in cli("resume r").out
    assert summary("r")["weights_sha256"] == whole["weights_sha256"]


@pytest.mark.parametrize("num_envs", [1, 2])
def test_an_env_that_can_exist_only_once_trains_as_advised(num_envs, cli):
    line = f"{QUICK} {TROUBLED} env=stateful_envs:Locks env.num_envs={num_envs} run_dir=r"
    refused = cli(line)
    assert refused.code and "BlockingIOError" in refused.err
    advice = refused.err.strip().rpartition("add ")[2].removesuffix(".")
    assert cli(f"{line} {advice}").code == 0 and summary("r")["status"] == "finished"
    assert cli("eval r episodes=1").code == 0


def test_runs_without_evaluations_can_be_swept_and_reported(cli, in_process):
    assert "training return" in cli(f"-m {QUICK} {TROUBLED} eval.episodes=0 seed=0,1 run_dir=s").out
    assert "training return" in cli("report s").out


@pytest.mark.slow
def test_an_env_that_prints_goes_on_when_its_reader_has_gone():
    line = f"{QUICK} {TROUBLED} env.kwargs.trouble=print total_steps=640 run_dir=r"
    with subprocess.Popen([*COMMAND, *line.split()], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
    assert process.returncode == 0 and summary("r")["status"] == "finished"
