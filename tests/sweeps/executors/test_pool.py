"""The processes of a sweep on this machine."""

import json
import signal
from pathlib import Path

import psutil
from harness import QUICK, SMALL, Forked, summary, wait_until

TINY = f"{QUICK} {SMALL['a2c']} env.backend=sync"


def test_jobs_share_a_parent_but_no_state_and_outlive_each_others_crashes(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    names = ["first", "crash", "second", "group", "last"]
    result = cli(f"-m {TINY} env=sweep_envs:Reporter total_steps=16 env.kwargs.name={','.join(names)} run_dir=s")
    assert result.code == 1
    assert [summary(f"s/name-{name}").get("error") for name in names] == [None, "killed by SIGKILL"] * 2 + [None]
    seen = [json.loads(Path(f"{name}.json").read_text()) for name in names]
    assert [job["names"] for job in seen] == [[name] for name in names]
    assert len({job["pid"] for job in seen}) == 5
    assert [job["parent"] == seen[0]["parent"] for job in seen] == [True, True, True, True, False]
    assert all(job["gpu"] == "5" and job["blocked"] == [] for job in seen)


def test_a_signal_to_every_process_saves_the_job_and_leaves_nothing_running():
    sweep = Forked(f"-m {TINY} total_steps=1e9 seed=0,1 run_dir=s")
    wait_until(lambda: Path("s/seed-0/metrics.jsonl").exists() and summary("s/seed-0")["steps"])
    processes = [psutil.Process(sweep.pid), *psutil.Process(sweep.pid).children(recursive=True)]
    for process in processes:
        process.terminate()
    assert sweep.wait()[0] == 128 + signal.SIGTERM
    assert summary("s/seed-0")["status"] == "stopped" and any(Path("s/seed-0/checkpoints").glob("step_*"))
    assert summary("s/seed-1")["steps"] == 0
    wait_until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in processes), 10)
