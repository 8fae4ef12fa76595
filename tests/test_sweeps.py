"""Grids, searches, launchers and ranks."""

import os
import re
import shlex
import signal
import socket
import sys
from pathlib import Path

import optuna
import psutil
import pytest
import torch
import yaml
from harness import QUICK, SMALL, InProcess, rows, start, summary, train, wait_until

from rltrain.config.compose import compose
from rltrain.runs.archive import read_archive
from rltrain.runs.folder import RunFolder
from rltrain.sweeps import pool
from rltrain.training.launch import launch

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
    launch(request, lambda row: workers.append((len(psutil.Process().children()) - before, torch.get_num_threads())), 1)
    assert workers == [(2, 1)]  # one for training and one for evaluation, which never work at once


def test_a_killed_sweep_skips_resumes_and_starts(cli, in_process):
    line = f"{TINY} total_steps=1600 checkpoint.every=160"
    process = start(f"-m {line} seed=0,1,2,3,4 run_dir=s")
    wait_until(lambda: any(Path("s/seed-2/checkpoints").glob("step_*.safetensors")))
    (job,) = psutil.Process(process.pid).children()
    process.kill()
    process.communicate()
    wait_until(lambda: not job.is_running() or job.status() == psutil.STATUS_ZOMBIE)  # no orphan trains on

    result = cli(f"-m {line} seed=0,1,2,3,4 run_dir=s")
    assert "2 skipped, 1 resumed, 2 started" in result.out and result.code == 0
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
    assert re.search(r"length=5 +2/2 +5 +0\s+env.kwargs.length=2 +2/2 +2 ", result.out)
    assert [path.name[:6] for path in Path("runs").iterdir()] == ["sweep_"] and len(list(Path().iterdir())) == 1


def test_a_sweep_stops_in_time(cli):
    result = cli(f"-m {TINY} seed=0,1 total_steps=1e9 max_minutes=0.01 run_dir=s")
    assert result.code == 75 and "run the same command" in result.out and summary("s/seed-1")["steps"] == 0


SEARCH = f"-m {TINY} env=toy_envs:Counter eval.every=32 total_steps=64 search.seeds=2 'run_dir=s ?%'"
SPACE = "algo.lr='tag(log,interval(1e-5,1e-2))' env.kwargs.length='int(interval(1,50))' network=mlp,gru"


def test_a_search_prunes_continues_and_names_its_winner(cli, in_process, monkeypatch):
    with monkeypatch.context() as killed:
        run = InProcess.run
        killed.setattr(InProcess, "run", lambda self, jobs: 143 if "002" in jobs[0].name else run(self, jobs))
        assert cli(f"{SEARCH} {SPACE} search.trials=8").code == 143
    result = cli(f"{SEARCH} {SPACE} search.trials=8")
    assert result.code == 0 and InProcess.ran[0] == "trial-002_seed-0"

    Path("s ?%").rename("s")
    trials = optuna.load_study(study_name="rltrain", storage="sqlite:///s/study.db").trials
    assert len(trials) == len({trial.params["algo.lr"] for trial in trials}) == 8
    assert {trial.state.name for trial in trials} == {"COMPLETE", "PRUNED"}
    for trial in trials:
        steps = {summary(f"s/trial-{trial.number:03d}_seed-{seed}")["steps"] for seed in (0, 1)}
        assert (
            steps == {64 if trial.state.name == "COMPLETE" else 32} and trial.value == trial.params["env.kwargs.length"]
        )
    printed = compose(shlex.split(re.search("Best: rltrain (.*)", result.out)[1])).settings
    assert printed == compose(["+experiment=s/best.yaml"]).settings
    assert printed.env.kwargs["length"] == max(trial.value for trial in trials)

    Path("s").rename("s ?%")
    assert cli(f"{SEARCH} {SPACE} search.trials=8").code == 0 and InProcess.ran == []
    assert "another algo.gamma" in cli(f"{SEARCH} {SPACE} algo.gamma=0.5").err


def test_a_search_whose_every_trial_fails_gives_up_and_can_be_run_again(cli, in_process):
    line = f"{SEARCH} env=toy_envs:Faulty env.kwargs.fault=raise env.kwargs.at=25 algo.lr='interval(1e-4,1e-3)'"
    line += " search.trials=4 search.seeds=1"
    result = cli(line)
    assert result.code == 1 and "Mend the cause" in result.out and len(InProcess.ran) == 3
    Path("mended").touch()
    assert "4 trials finished" in cli(line).out


@pytest.mark.parametrize(("algo", "env"), [("ppo", "CartPole"), ("sac", "Pendulum"), ("dqn", "CartPole")])
def test_shipped_search_spaces(algo, env, cli, in_process):
    line = f"-m {QUICK} {SMALL[algo]} env={env} search={algo} search.trials=1 search.seeds=1 total_steps=24 run_dir=s"
    assert cli(line).code == 0
    best = yaml.safe_load(Path("s/best.yaml").read_text())["algo"]
    assert best["batch_size"] == 8 and "gamma" in best  # a fixed key is not searched


def test_a_preempted_submitit_job_saves_and_is_requeued():
    line = f"{TINY} total_steps=8000"
    process = start(f"-m {line} seed=0,1 hydra/launcher=submitit_local run_dir=s")
    wait_until(lambda: summary("s/seed-0").get("steps") and summary("s/seed-1").get("steps"))
    tasks = [each for each in psutil.Process(process.pid).children(True) if "submitit.core._submit" in each.cmdline()]
    for task in tasks:
        task.send_signal(signal.SIGUSR2)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert re.search(
        r"(?s)Stopped and saved at step ([\d,]+).*Continuing from step \1\.", Path("s/seed-0/train.log").read_text()
    )
    assert summary("s/seed-0")["weights_sha256"] == train(line)["weights_sha256"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_ranks(line):
    """Two ranks on loopback, as torchrun starts them, but with nobody to end one when the other dies."""
    port = free_port()
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": LOOPBACK}
    return [start(line, env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]


LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


def test_two_ranks_learn_and_resume_exactly_after_one_is_killed(cli):
    line = f"{QUICK} algo=ppo env=toy_envs:Recall network=gru wrappers=mujoco env.backend=sync env.num_envs=8"
    line += " algo.horizon=6 algo.epochs=3 algo.lr=3e-3 algo.target_kl=0.05 total_steps=4800 checkpoint.every=480"
    line += " log.every=96 eval.episodes=20"
    # Each rank reports its own weights when it is done.
    Path("both.py").write_text(
        "import os, sys\nfrom rltrain.cli.main import main\nfrom rltrain.runs.archive import digest\n"
        "from rltrain.training.runner import Runner\nrun = Runner.run\n"
        "def reporting(self):\n    code = run(self)\n"
        "    open('rank' + os.environ['RANK'], 'w').write(digest(dict(self.learner.algorithm.state_dict())))\n"
        "    return code\nRunner.run = reporting\nmain()\n"
    )
    whole = start(
        f"--master-port={free_port()} both.py {line} run_dir=whole",
        TORCHRUN,
        env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK},
    )
    output = whole.communicate()[0]
    assert whole.returncode == 0 and output.count("Finished 4,800 steps") == 1, output
    assert Path("rank0").read_text() == Path("rank1").read_text() == summary("whole")["weights_sha256"]
    assert summary("whole")["eval_return"] == 1 and rows("whole")[1]["episode/count"] == 32
    first, second = read_archive(Path("whole/checkpoints/step_0000004800.safetensors"))["ranks"]
    assert first["collector"]["envs"][0]["stream"] != second["collector"]["envs"][0]["stream"]

    leader, other = start_ranks(f"{line} run_dir=killed")
    wait_until(lambda: any(Path("killed/checkpoints").glob("step_*.safetensors")))
    other.kill()
    assert "lost contact" in leader.communicate(timeout=60)[0] and RunFolder("killed").status() == "failed"
    other.communicate()
    outputs = [rank.communicate()[0] for rank in start_ranks("resume killed")]
    assert "not bit-exact" not in outputs[0] and outputs[1] == ""
    assert summary("killed")["weights_sha256"] == summary("whole")["weights_sha256"]
    assert "not bit-exact: ranks was 2, now 1" in cli("resume killed total_steps=4896").out


def test_replay_based_algorithms_are_refused_on_several_ranks():
    ranks = start_ranks("algo=sac env=Pendulum")
    outputs = [rank.communicate()[0] for rank in ranks]
    assert "sac cannot run on several ranks" in outputs[0]
    assert [rank.returncode for rank in ranks] == [2, 2] and not Path("runs").exists()
