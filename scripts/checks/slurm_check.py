"""Puts a grid and a search through what a cluster does to jobs, on a real Slurm of one node that this script starts.

    python scripts/checks/slurm_check.py [--keep]

It needs Debian's slurmctld, slurmd, slurm-client and munge, with none of their services running. The cluster listens on
loopback only, and lives in a temporary folder. Every run must end with the weights of an unbroken one, and Slurm must
have had no more jobs than the interruptions call for. The runs mostly sleep.
"""

import argparse
import getpass
import ipaddress
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from rltrain.runs.folder import RunFolder

PATIENCE_SECONDS = 600

SLURM_CONF = """\
ClusterName=check
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
# A requeued job may start again only once its credential has expired.
AuthInfo=socket={home}/munge.socket,cred_expire=20
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
KillWait=10
MinJobAge=7200
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdLogFile={home}/slurmd.log
NodeName={host} NodeAddr=127.0.0.1 CPUs=8
PartitionName=all Nodes=ALL Default=YES
"""

ENV = '''
import os, time
import gymnasium as gym
import numpy as np


class Sleepy(gym.Env):
    """Pays for the action that matches its cue. Files in the working folder make it slow, or crash once."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.see(), {}

    def see(self):
        self.cue = self.np_random.integers(2)
        return np.array([self.cue], np.float32)

    def step(self, action):
        if os.path.exists("slow"):
            time.sleep(0.5)
        if os.path.exists("crash"):
            try:
                os.remove("crash")
                os._exit(7)
            except FileNotFoundError:
                pass
        self.steps += 1
        reward = float(action == self.cue)
        return self.see(), reward, self.steps == 5, False, {}
'''

RUN = (
    "-m algo=a2c env=sleepy:Sleepy env.backend=sync env.num_envs=1 env.reseed_every=5 algo.horizon=4 "
    "network.hidden=[8] total_steps=2400 eval.every=1200 eval.episodes=4 threads=1 device=cpu compile=false run_dir=s"
)
GRID = f"{RUN} seed=0,1,2"
SEARCH = f"{RUN} algo.lr=tag(log,interval(1e-5,1e-2)) search.seeds=1 search.trials=5 jobs=3"
# Two jobs run at a time, so the third is queued.
ON_SLURM = "hydra/launcher=submitit_slurm hydra.launcher.array_parallelism=2"
SHORT_LIMIT = "hydra.launcher.timeout_min=2 hydra.launcher.signal_delay_s=30 hydra.launcher.max_num_timeout=1"


def slurm(line):
    assert "SLURM_CONF" in os.environ  # without it, a client asks DNS for a controller
    return subprocess.run(line.split(), capture_output=True, text=True, check=True).stdout.split()


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting until {what}"
        time.sleep(1)


def free_ports():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


def loopback_host():
    """Slurm listens on the address that the host's name has."""
    name = socket.gethostname()
    entries = [line.partition("#")[0].split() for line in Path("/etc/hosts").read_text().splitlines()]
    addresses = [words[0] for words in entries if name in words[1:]]
    if addresses[:1] != ["127.0.0.1"]:
        sys.exit(f"/etc/hosts must give {name} the address 127.0.0.1, or the cluster would not stay on loopback.")
    return name.partition(".")[0]


def assert_on_loopback(home):
    """Of the daemons, and of what they start: those detach themselves, but all have this cluster's SLURM_CONF."""
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get("SLURM_CONF") == str(home / "slurm.conf"):
            with suppress(psutil.NoSuchProcess):
                for connection in process.net_connections():
                    if connection.status == psutil.CONN_LISTEN:
                        assert ipaddress.ip_address(connection.laddr.ip).is_loopback, (process, connection)


@contextmanager
def started(command, log, **options):
    with log.open("a") as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, **options)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


@contextmanager
def cluster(home):
    settings = {"home": home, "host": loopback_host(), "user": getpass.getuser(), "ports": free_ports()}
    (home / "slurm.conf").write_text(SLURM_CONF.format(**settings))
    os.environ["SLURM_CONF"] = str(home / "slurm.conf")
    os.environ["PATH"] += ":/usr/sbin"
    home.chmod(0o755)  # munged wants its socket's folder open to all
    for name in ("state", "spool"):
        (home / name).mkdir()
    (home / "munge.key").touch(0o600)
    (home / "munge.key").write_bytes(os.urandom(128))
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    munged = ["munged", "--foreground", *(f"--{option}={home}/munge.{end}" for option, end in files.items())]
    with ExitStack() as daemons:
        daemons.enter_context(started(munged, home / "daemons.log"))
        wait_until((home / "munge.socket").exists, "munged listens")
        for daemon in ("slurmctld", "slurmd"):
            daemons.enter_context(started([daemon, "-D"], home / "daemons.log"))
        wait_until(lambda: slurm("sinfo --noheader --format=%T") == ["idle"], "the node is up")
        assert_on_loopback(home)
        try:
            yield
        finally:
            if left := slurm("squeue --noheader --format=%F"):
                slurm(f"scancel {' '.join(set(left))}")
            wait_until(lambda: not slurm("squeue --noheader"), "the queue is empty")


class Sweep:
    """One command, run again and again in a working folder of its own."""

    def __init__(self, home, name, line, stack):
        self.name = name
        self.line = line
        self.stack = stack
        self.folder = home / name
        self.folder.mkdir()
        (self.folder / "sleepy.py").write_text(ENV)
        self.commands = 0

    def start(self, extra="", **variables):
        self.commands += 1
        self.log = self.folder / f"command-{self.commands}.log"
        command = [sys.executable, "-m", "rltrain", *f"{self.line} {extra}".split()]
        self.process = self.stack.enter_context(started(command, self.log, cwd=self.folder, env=os.environ | variables))

    def submit(self, extra="", **variables):
        self.start(f"{ON_SLURM} hydra.launcher.name={self.name} {extra}", **variables)

    def wait_until(self, condition, what):
        """While the command waits too."""
        wait_until(lambda: self.process.poll() is not None or condition(), what)
        assert self.process.poll() is None, f"the command ended before {what}:\n{self.log.read_text()}"

    def expect(self, what, code, jobs, statuses=None):
        assert self.process.wait(PATIENCE_SECONDS) == code, self.log.read_text()
        assert not slurm(f"squeue --noheader --name={self.name}"), "the command left jobs in the queue"
        assert len(self.jobs()) == jobs, self.jobs()
        found = sorted(run.status() for run in self.runs())
        assert statuses is None or found == statuses.split(), found
        print(f"{self.name:<8}{what}: exit code {code}, {jobs} Slurm jobs so far", flush=True)

    def jobs(self):
        """All that Slurm has ever had."""
        return sorted(slurm(f"squeue --noheader --array --states=all --name={self.name} --format=%i"))

    def runs(self):
        return [RunFolder(path.parent) for path in sorted(self.folder.glob("s/*/summary.json"))]

    def training(self):
        return [run for run in self.runs() if run.status() == "running" and run.read_summary()["steps"]]

    def weights(self):
        return {run.path.name: run.read_summary()["weights_sha256"] for run in self.runs()}

    def set_slow(self, slow):
        (self.folder / "slow").touch() if slow else (self.folder / "slow").unlink()


def continuations(run):
    return run.log_file.read_text().count("Continuing from step")


def interrupt(sweep, legs):
    """`legs` is how many jobs the unbroken sweep takes."""
    sweep.set_slow(True)
    sweep.submit()
    sweep.wait_until(lambda: len(sweep.training()) == 2, "two jobs train")
    assert_on_loopback(sweep.folder.parent)
    sweep.process.kill()
    sweep.submit()
    sweep.wait_until(lambda: "3 jobs are queued or training already" in sweep.log.read_text(), "it finds its jobs")

    requeued, cancelled, _ = sweep.runs()
    first, second, _ = sweep.jobs()
    slurm(f"scontrol requeue {first}")
    slurm(f"scancel {second}")
    sweep.wait_until(lambda: continuations(requeued) == 1, "the requeued job continues")
    sweep.set_slow(False)
    sweep.expect("a killed submitter, a requeue and a cancelled job", 75, 3, "finished finished stopped")

    sweep.set_slow(True)
    sweep.submit(SHORT_LIMIT)
    sweep.expect("a time limit with a requeue left, then one with none", 75, 4, "finished finished stopped")
    assert continuations(cancelled) == 2 and cancelled.read_summary()["weights_sha256"]

    sweep.set_slow(False)
    sweep.submit()
    sweep.expect("to the end", 0, legs + 2)


def kill(sweep, legs):
    """The submitter dies at its worst moment, as sbatch returns. Later a job dies while another is queued."""
    fatal = sweep.folder / "sbatch"
    fatal.write_text(f'#!/bin/sh\n{shutil.which("sbatch")} "$@"\nkill -KILL $PPID\n')
    fatal.chmod(0o755)
    sweep.submit(PATH=f"{sweep.folder}:{os.environ['PATH']}")
    assert sweep.process.wait() == -9

    # Those three jobs were never given their work. They die, and three others take their place.
    sweep.set_slow(True)
    sweep.submit()
    sweep.wait_until(lambda: len(sweep.training()) == 2, "two jobs train")
    (sweep.folder / "crash").touch()
    sweep.wait_until(lambda: "failed    seed" in sweep.log.read_text(), "the crash is shown")
    sweep.set_slow(False)
    sweep.expect("a submitter killed as sbatch returned, and a crash", 1, 6, "failed finished finished")
    sweep.submit()
    sweep.expect("to the end", 0, legs + 4)


def run_unbroken(home, name, line):
    with ExitStack() as stack:
        sweep = Sweep(home, f"unbroken-{name}", line, stack)
        sweep.start()
        assert sweep.process.wait() == 0, sweep.log.read_text()
    legs = sum(line.startswith(("started ", "resumed ")) for line in sweep.log.read_text().splitlines())
    return sweep.weights(), legs


def check(home, name, line, scenario, unbroken):
    weights, legs = unbroken.result()
    with ExitStack() as stack:
        sweep = Sweep(home, name, line, stack)
        scenario(sweep, legs)
    assert sweep.weights() == weights and all(weights.values()), (sweep.weights(), weights)
    print(f"{name:<8}all {len(weights)} runs have the weights of unbroken ones", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--keep", action="store_true", help="keep the folder, as is done after a failure")
    options = parser.parse_args()
    if not (shutil.which("sbatch") and shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin")):
        sys.exit("This needs Debian's slurmctld, slurmd, slurm-client and munge.")
    home = Path(tempfile.mkdtemp(prefix="rltrain-slurm-"))
    with cluster(home), ThreadPoolExecutor(5) as threads:
        print(*slurm("sinfo --version"), "in", home, flush=True)
        grid = threads.submit(run_unbroken, home, "grid", GRID)
        search = threads.submit(run_unbroken, home, "search", SEARCH)
        checks = [
            threads.submit(check, home, "grid", GRID, interrupt, grid),
            threads.submit(check, home, "search", SEARCH, interrupt, search),
            threads.submit(check, home, "kills", GRID, kill, grid),
        ]
    for each in checks:
        each.result()
    if not options.keep:
        shutil.rmtree(home)


if __name__ == "__main__":
    main()
