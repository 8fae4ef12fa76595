"""Ways to run rltrain and to look inside it."""

import copy
import itertools
import json
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hydra.types import RunMode

from rltrain.callbacks.base import RowFunction
from rltrain.checkpoint.archive import read_archive
from rltrain.cli.main import main
from rltrain.config.compose import compose, create_hydra
from rltrain.config.composer.job_request import job_values, request_from
from rltrain.config.composer.loader import PRIMARY
from rltrain.config.keys import flatten, lay_over, lookup
from rltrain.config.overrides import parse_values, protect_paths
from rltrain.config.request import is_left_open
from rltrain.config.settings import RunSettings
from rltrain.envs.backends.choice import choose_source
from rltrain.errors import InputError, RunError
from rltrain.learner.build import build_algorithm
from rltrain.learner.learner import Learner
from rltrain.runtime.ranks import Ranks
from rltrain.setup.plan import make_plan
from rltrain.system.process import configure_process
from rltrain.training.collectors import build_collector, opponent_scripts, teacher_script
from rltrain.training.launch import launch
from rltrain.training.start import Caller

configure_process()  # here, so that forked processes do too

ROOT = Path(__file__).parents[1]
STORED = ROOT / "tests" / "stored_runs"
COMMAND = [sys.executable, "-m", "rltrain"]
QUICK = "threads=1 device=cpu compile=false eval.episodes=2 eval.every=1e9"

ON_POLICY = "algo.horizon=8 env.num_envs=2 network.hidden=[8]"
OFF_POLICY = "algo.warmup_steps=20 algo.batch_size=8 algo.buffer_size=100 algo.updates_per_step=0.5 network.hidden=[8]"
SMALL = {
    **{name: f"algo={name} {ON_POLICY}" for name in ("a2c", "iac", "snac", "seac")},
    **{name: f"algo={name} {ON_POLICY} algo.epochs=2 algo.batch_size=8" for name in ("ppo", "ippo", "mappo", "gail")},
    "sil": f"algo=sil {ON_POLICY} algo.imitation_batch_size=8 algo.buffer_size=100",
    **{name: f"algo={name} {OFF_POLICY}" for name in ("dqn", "c51", "rainbow", "ddpg", "td3", "sac", "qmix")},
}

# Forking from a process that has imported everything saves seconds for each kill.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    [
        "rltrain.training.launch",
        "tensorboard.plugins.hparams.summary_v2",
        "mujoco",
        "ale_py",
        "pettingzoo",
        "pytest",
        "rltrain.cli.train",
    ]
)
# Hydra is most of a tiny run's time. It is asked about these, and its answer is kept; other keys are laid over that.
_CHOICES = re.compile(r"[+]*(algo|env|network|wrappers|preset|env\.(id|name|family))=")


@cache
def _composed(*choices):
    cfg = create_hydra().config_loader.load_configuration(PRIMARY, protect_paths(list(choices)), RunMode.RUN)
    return job_values(cfg, cfg.hydra, resolve=False), request_from(cfg, cfg.hydra)


def request(line):
    arguments = line.split()
    if not re.search(r"experiment|~|\$", line):
        with suppress(InputError):  # a message is that of the real thing
            values, base = _composed(*filter(_CHOICES.match, arguments))
            values, typed = copy.deepcopy(values), set(base.explicit_keys)
            for argument in itertools.filterfalse(_CHOICES.match, arguments):
                for key, value in parse_values([argument]).items():
                    lay_over(values, key, value)
                    typed |= set(flatten({key: value}))
            typed = frozenset(key for key in typed if not is_left_open(key, lookup(values, key)))
            return replace(base, settings=RunSettings.parse(values).with_algo_checked(), explicit_keys=typed)
    return compose(arguments)


def train(line, callback=None):
    return launch(request(f"{QUICK} {line}"), Caller(observers=[RowFunction(callback)] if callback else [])).summary


def record(cli, line, episodes=40):
    train(f"{line} env.backend=sync run_dir=teacher")
    assert cli(f"eval teacher record=toy/expert episodes={episodes}").code == 0


def settings(line):
    return compose(line.split()).settings


def make(factory, backend="sync", count=1):
    return closing(choose_source(backend, factory, count, 2, 60).build(count))


def rows(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def summary(folder):
    path = Path(folder, "summary.json")
    return json.loads(path.read_text()) if path.exists() else {}


def read_checkpoint(path):
    return read_archive(Path(path))[0]


def _train_until_killed(request, step, variables):
    os.environ.update(variables)
    kill = RowFunction(lambda row: os.kill(os.getpid(), signal.SIGKILL) if row["step"] >= step else None)
    launch(request, Caller(observers=[kill]))


def train_and_kill(line, step):
    """SIGKILL at the first logged row at or after `step`."""
    process = _processes.Process(target=_train_until_killed, args=(request(f"{QUICK} {line}"), step, dict(os.environ)))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def weights_after_two_legs(line):
    train(f"{line} stop_at_step=32")
    return train(line)["weights_sha256"]


def assert_resumes_exactly(line, capsys, total=160, saved=64, killed=112):
    line = f"total_steps={total} log.every=16 checkpoint.every={saved} {line}"
    whole = train(f"{line} run_dir=whole")
    train_and_kill(f"{line} run_dir=killed", killed)
    continued = train(f"{line} run_dir=killed")
    assert f"Continuing from step {saved}." in capsys.readouterr().out
    assert continued["weights_sha256"] == whole["weights_sha256"]
    for key in ("step", "episode/return", "eval/return"):
        assert [row.get(key) for row in rows("killed")] == [row.get(key) for row in rows("whole")]


def start(line, command=COMMAND, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([*command, *line.split()], **pipes, **options)


def _command(line, variables, output):
    os.environ.update(variables)
    for descriptor in (1, 2):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.argv[1:] = line.split()
    main()


class Forked:
    """A command in a process of its own, as `start` gives, but without the seconds that importing takes."""

    def __init__(self, line, **variables):
        descriptor, self.output = tempfile.mkstemp(dir="..")
        os.close(descriptor)
        self.process = _processes.Process(target=_command, args=(line, os.environ | variables, self.output))
        self.process.start()
        self.pid = self.process.pid

    def wait(self):
        """Its exit code, and what it printed."""
        self.process.join(300)
        return self.process.exitcode, Path(self.output).read_text()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def start_ranks(line):
    """Two ranks on loopback, as torchrun starts them, but with nobody to end one when the other dies."""
    port = free_port()
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": LOOPBACK}
    return [Forked(line, **shared, RANK=rank, LOCAL_RANK=rank) for rank in "01"]


needs_mujoco_batch = pytest.mark.skipif(not find_spec("mujoco.batch"), reason="this MuJoCo has no native backend")


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


class Parts:
    """A run's parts, without its runner or its folder."""

    def __init__(self, line, device="cpu"):
        settings = request(f"{QUICK} {line}").settings
        self.plan = plan = make_plan(
            settings, Ranks(), teacher=teacher_script(settings), players=opponent_scripts(settings)
        )
        self.envs = plan.source.build(plan.num_envs)
        self.algorithm = build_algorithm(plan.settings, plan.spaces, torch.device(device), Ranks(), envs=self.envs)
        self.learner = Learner(self.algorithm)
        self.collector = build_collector(plan, self.algorithm, self.envs, 0)
        self.collector.restart()
        self.steps = 0

    @torch.no_grad()
    def collect(self, horizon=None):
        self.algorithm.advance(self.steps, self.plan.settings.total_steps)
        rollout = self.collector.collect(horizon or self.plan.algo.horizon)
        self.steps += rollout.reward.shape[0] * rollout.reward.shape[1]
        return rollout

    @torch.no_grad()
    def iterate(self, times=1):
        for _ in range(times):
            self.learner.learn(self.collect())
        return self.learner.report()

    @torch.no_grad()
    def compute_advantages(self, rollout):
        return self.algorithm.compute_advantages(rollout, rollout.reward)

    def weights(self):
        return torch.cat([optimizer.weights.flatten() for optimizer in self.algorithm.optimizers])


class InProcess:
    """Stands in for the pool where a test is about which jobs run, not about their processes."""

    ran = []

    def __init__(self, size, max_minutes):
        InProcess.ran = []

    def run(self, jobs):
        for job in jobs:
            if not job.is_finished():
                InProcess.ran.append(job.name)
                settings = job.request.settings.changed({"run_dir": str(job.folder.path)})
                with suppress(RunError):
                    launch(replace(job.request, settings=settings), Caller("sweep", cores=1))
        return 0
