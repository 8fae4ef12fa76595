"""Grids."""

import os
import re
import signal
from pathlib import Path

import psutil
import pytest
import torch
from harness import QUICK, SMALL, Forked, InProcess, summary, train, wait_until

from rltrain.callbacks.base import RowFunction
from rltrain.config.compose import compose
from rltrain.sweeps.executors import pool
from rltrain.training.launch import launch
from rltrain.training.start import Caller

TINY = f"{QUICK} {SMALL['a2c']} env.backend=sync"


def test_failures_show_at_once_and_harm_no_other_job(cli, monkeypatch):
    monkeypatch.setattr(pool, "allowed_cores", lambda: 2)
    line = f"{TINY} env=toy_envs:Faulty total_steps=96 threads=auto algo.critic_heads=4"
    result = cli(f"-m {line} env.kwargs.fault=none,raise,exit,mild jobs=2 run_dir=s")
    assert result.code == 1
    statuses = [summary(f"s/fault-{name}")["status"] for name in ("none", "raise", "exit", "mild")]
    assert statuses == ["finished", "failed", "failed", "finished"]
    for name, cause in (("raise", "the arm fell off"), ("exit", "exited with code 7")):
        assert cause in Path(f"s/fault-{name}/train.log").read_text() and cause in result.out
    assert result.out.index("the arm fell off") < result.out.index("finished  fault-mild")
    assert result.out.count("algo.critic_heads has no effect") == 1
    assert "threads: 1" in Path("s/fault-mild/config.yaml").read_text()
    assert summary("s/fault-mild")["weights_sha256"] == train(f"{line} threads=1")["weights_sha256"]


def test_a_jobs_env_workers_keep_to_its_share_of_the_cores():
    workers = []
    request = compose(f"{TINY} threads=auto env.backend=async env.num_envs=4 total_steps=1".split())
    before = len(psutil.Process().children())
    count = RowFunction(lambda _: workers.append((len(psutil.Process().children()) - before, torch.get_num_threads())))
    launch(request, Caller("sweep", cores=1, observers=[count]))
    assert workers == [(2, 1)]  # one for training and one for evaluation, which never work at once


@pytest.mark.slow
def test_a_killed_sweep_skips_resumes_and_starts(cli, in_process):
    line = f"{TINY} total_steps=800 checkpoint.every=160"
    process = Forked(f"-m {line} seed=1,2,3 run_dir=s")
    wait_until(lambda: any(Path("s/seed-2/checkpoints").glob("step_*.safetensors")))
    (job,) = psutil.Process(process.pid).children()
    os.kill(process.pid, signal.SIGKILL)
    wait_until(lambda: not job.is_running() or job.status() == psutil.STATUS_ZOMBIE)  # no orphan trains on

    result = cli(f"-m {line} seed=1,2,3 run_dir=s")
    assert "1 skipped, 1 resumed, 1 started" in result.out and result.code == 0
    assert summary("s/seed-2")["weights_sha256"] == train(f"{line} seed=2")["weights_sha256"]


def test_adding_a_seed_or_a_value_runs_only_what_is_new(cli, in_process):
    def run(line):
        assert cli(f"-m {TINY} total_steps=16 run_dir=s {line}").code == 0
        return InProcess.ran

    assert run("seed=0,1") == ["seed-0", "seed-1"]
    Path("s/seed-1").rename("s/renamed")
    assert run("seed=2,1,0") == ["seed-2"]
    assert run("seed=0,1 algo.lr=7e-4,0.0007,5e-3") == ["seed-0_lr-0.005", "seed-1_lr-0.005"]  # the default is 7e-4
    assert run("seed=0,1") == []
    assert run("seed=0 algo.gamma=0.5") == ["run"]
    assert run("seed=0 total_steps=32") == ["seed-0"] and summary("s/seed-0")["steps"] == 32


def test_a_job_prefers_the_run_that_has_its_budget_and_a_sweeps_folder_takes_no_single_run(cli, in_process):
    assert cli(f"-m {TINY} total_steps=16,32 run_dir=s").code == 0
    assert cli(f"-m {TINY} total_steps=32 run_dir=s").code == 0 and InProcess.ran == []
    assert "Add -m" in cli(f"{TINY} total_steps=16 run_dir=s").err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-m env=toy_envs:Countr seed=0,1", "Did you mean Counter"),
        ("-m env=toy_envs:Counter device=cuda:7 seed=0,1", "device=cuda:7 is missing"),
        ("-m init_from=nowhere seed=0,1", "not a run folder"),
        ("-m algo=td3 seed=0,1 hydra/launcher=submitit_local", "td3 does not fit"),
        ("-m algo.gamma='interval(0.5,2)'", "algo.gamma"),
        ("-m algo.epochs='interval(1,10)'", "int(interval"),
        ("search=ppo", "add -m"),
    ],
)
def test_a_mistake_is_found_before_any_job_starts(line, message, cli):
    result = cli(line)
    assert result.code == 2 and message in result.err and not list(Path().iterdir())


def test_the_ranking_averages_over_seeds(cli, in_process):
    result = cli(f"-m {TINY} env=toy_envs:Counter total_steps=16 env.kwargs.length=2,5 seed=0,1")
    assert re.search(r"(?s)length=5 +eval return +2 +0 +5 .*length=2 +eval return +2 +0 +2 ", result.out)
    assert [path.name[:6] for path in Path("runs").iterdir()] == ["sweep_"] and len(list(Path().iterdir())) == 1


def test_a_sweep_stops_in_time(cli):
    result = cli(f"-m {TINY} seed=0,1 total_steps=1e9 max_minutes=0.01 run_dir=s")
    assert result.code == 75 and "run the same command" in result.out and summary("s/seed-1")["steps"] == 0
