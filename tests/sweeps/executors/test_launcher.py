"""Jobs under Hydra's launchers. scripts/checks/slurm_check.py does the like on a real Slurm."""

import json
import multiprocessing
import os
import re
import shutil
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import QUICK, SMALL, summary, train
from hydra.core.plugins import Plugins
from submitit.core.submission import process_job

from rltrain.sweeps.executors import launcher

RUN = f"{QUICK} {SMALL['a2c']} env=sweep_envs:Signalled env.backend=sync total_steps=96"
ON_SLURM = f"-m {RUN} run_dir=s hydra/launcher=submitit_slurm hydra.launcher.timeout_min=1"
SEARCH = "algo.lr='interval(1e-4,1e-3)' search.trials=1 search.seeds=1"


class FakeSlurm:
    """Slurm's commands as shell scripts. Each time that the sweep sleeps, the next of `events` happens."""

    def __init__(self, monkeypatch):
        Path("bin").mkdir()
        self.install("sbatch", 'echo "$1" >> submitted; echo "Submitted batch job $(grep -c . submitted)"')
        self.install("squeue", "cat queue")
        self.install("srun", "")
        Path("submitted").touch()
        Path("queue").touch()
        monkeypatch.setenv("PATH", f"{Path('bin').resolve()}:{os.environ['PATH']}")
        monkeypatch.setattr(launcher, "time", SimpleNamespace(monotonic=time.monotonic, sleep=self.tick))
        self.states = {}
        self.events = []

    def install(self, name, body):
        Path("bin", name).write_text(f"#!/bin/sh\n{body}\n")
        Path("bin", name).chmod(0o755)

    def jobs(self):
        """Each one's script, by its id."""
        jobs = {}
        for number, script in enumerate(map(Path, Path("submitted").read_text().splitlines()), 1):
            array = re.search(r"--array=0-(\d+)", script.read_text())
            ids = [f"{number}_{index}" for index in range(int(array[1]) + 1)] if array else [str(number)]
            jobs |= dict.fromkeys(ids, script)
        return jobs

    def tick(self, seconds):
        assert self.events, "the sweep waits for nothing"
        try:
            self.events.pop(0)()
        finally:
            rows = [
                (job.partition("_")[2] or "N/A", self.states.get(job, "PENDING"), script)
                for job, script in self.jobs().items()
            ]
            Path("queue").write_text("".join("{}|{}|{}\n".format(*row) for row in rows))

    def run(self, job, signalled=None, state=None):
        """The event of a job's running to its end, through submitit's own entry point."""

        def on_node():
            array, _, index = job.partition("_")
            os.environ.update(SUBMITIT_EXECUTOR="slurm", SLURM_JOB_ID=array)
            os.environ.update({"SLURM_ARRAY_JOB_ID": array, "SLURM_ARRAY_TASK_ID": index} if index else {})
            process_job(self.jobs()[job].parent / "%j")

        def event():
            if signalled:
                Path("signal").write_text(str(int(signalled)))
            process = multiprocessing.get_context("fork").Process(target=on_node)
            process.start()
            process.join()
            self.states[job] = state or ("FAILED" if process.exitcode else "COMPLETED")

        return event

    def command(self, cli, line, *events):
        self.events = list(events)
        result = cli(f"{ON_SLURM} {line}")
        assert not self.events, f"the sweep did not wait:\n{result.out}{result.err}"
        return result


def interrupt():
    raise KeyboardInterrupt


def nothing():
    pass


@pytest.fixture
def slurm(monkeypatch):
    return FakeSlurm(monkeypatch)


@pytest.mark.slow
def test_a_preempted_submitit_job_saves_and_is_requeued(cli):
    Path("signal").write_text(str(int(signal.SIGUSR2)))
    result = cli(f"-m {RUN} hydra/launcher=submitit_local run_dir=s")
    assert result.code == 0, result.out
    assert re.search(
        r"(?s)Stopped and saved at step 48.*Continuing from step 48\.", Path("s/run/train.log").read_text()
    )
    assert summary("s/run")["weights_sha256"] == train(RUN)["weights_sha256"]


def test_a_trial_that_is_out_of_requeues_or_cancelled_is_stopped_and_continues(cli, slurm):
    assert slurm.command(cli, SEARCH, slurm.run("1", signal.SIGUSR2)).code == 75
    saved = summary("s/trial-000_seed-0")
    assert (saved["status"], saved["steps"], slurm.states["1"]) == ("stopped", 48, "COMPLETED")
    assert slurm.command(cli, SEARCH, slurm.run("2", signal.SIGKILL, "CANCELLED")).code == 75
    assert "1 trial finished, 0 pruned, 0 failed" in slurm.command(cli, SEARCH, slurm.run("3")).out


def test_a_sweep_waits_for_its_queued_jobs_when_one_dies(cli, slurm):
    result = slurm.command(cli, "seed=0,1", slurm.run("1_0", signal.SIGKILL), nothing, slurm.run("1_1"))
    assert result.code == 1 and [summary(f"s/seed-{seed}")["status"] for seed in (0, 1)] == ["failed", "finished"]
    assert Path(summary("s/seed-0")["error"].partition("log is in ")[2], "1_0_submitted.pkl").exists()


def test_a_second_command_submits_only_what_is_not_in_the_queue(cli, slurm):
    assert "stay there" in slurm.command(cli, "seed=0,1", interrupt).out
    slurm.install("squeue", "echo Unable to contact slurm controller >&2; exit 1")
    events = [lambda: slurm.install("squeue", "cat queue"), *map(slurm.run, ("2", "1_1", "1_0"))]
    result = slurm.command(cli, "seed=0,1,2", *events)
    assert result.code == 0 and list(slurm.jobs()) == ["1_0", "1_1", "2"] and "Unable to contact" in result.out


def test_a_queued_job_with_a_smaller_budget_is_followed_by_another(cli, slurm):
    slurm.command(cli, "total_steps=16", interrupt)
    assert slurm.command(cli, "", slurm.run("1"), slurm.run("2")).code == 0 and summary("s/run")["steps"] == 96


def test_a_job_is_found_though_sbatch_never_gave_its_id_and_is_replaced_once_it_dies(cli, slurm):
    sbatch = Path(shutil.which("sbatch")).read_text()
    slurm.install("sbatch", 'echo "$1" >> submitted; echo "N/A|PENDING|$1" > queue; echo Socket timed out >&2; exit 1')
    result = slurm.command(cli, "")
    assert result.code == 1 and "Socket timed out" in result.err and "Traceback" not in result.err
    slurm.install("sbatch", sbatch)
    counts = []

    def dies():  # it was never given its work
        counts.append(len(slurm.jobs()))
        slurm.states["1"] = "FAILED"

    result = slurm.command(cli, "", dies, slurm.run("2"))
    assert (result.code, counts, list(slurm.jobs())) == (0, [1], ["1", "2"])


def test_a_job_that_cannot_start_has_failed_and_the_launchers_settings_reach_slurm(cli, slurm):
    options = "partition=long", "cpus_per_task=4", "submitit_folder=logs/%j"
    line = " ".join(["env.kwargs.wrong=1", *(f"hydra.launcher.{option}" for option in options)])
    assert slurm.command(cli, line, slurm.run("1")).code == 1 and summary("s/run")["status"] == "failed"
    script = slurm.jobs()["1"]
    assert script.parents[1] == Path("logs").resolve()
    assert {"--partition=long", "--cpus-per-task=4", "--time=1"} <= set(script.read_text().split())


def test_another_launcher_gets_each_job_with_its_folder_and_a_dead_one_has_failed(cli, monkeypatch):
    def launch(lines, first):
        folder = lines[0][-1].removeprefix("run_dir=").strip("'\"")
        Path(folder, "summary.json").write_text(json.dumps({"status": "running"}))
        raise RuntimeError("a worker died")

    monkeypatch.setattr(Plugins, "instantiate_launcher", lambda *arguments: SimpleNamespace(launch=launch))
    result = cli(f"-m {RUN} seed=0,1 run_dir=s hydra.launcher._target_=other.Launcher")
    assert result.code == 1 and "a worker died" in result.out
    assert [summary(f"s/seed-{seed}")["status"] for seed in (0, 1)] == ["failed", "stopped"]
