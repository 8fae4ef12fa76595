"""Records the jobs that are given to submitit, and finds their state even if the command that submitted them is gone.

A job is found by the name of its submission's folder, which is chosen and recorded before anything is submitted.
submitit's own way needs the job's id, which a kill can lose, and Slurm's accounting, which not every cluster has.
"""

import json
import os
import signal
import subprocess
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from enum import Enum
from pathlib import Path
from typing import Any

import psutil

from rltrain.runs.files import write_atomically
from rltrain.system.exit_codes import PAUSED
from rltrain.system.terminal import say

_RECORD = ".submission.json"


@dataclass(frozen=True)
class Submission:
    """The latest submission of a run, which is kept in its folder."""

    queue: str
    name: str  # of the submission's folder
    position: int  # in its job array
    goal: int  # the step that it trains to
    exit_code: int | None = None  # it stays None if the job is killed

    @classmethod
    def read(cls, run_dir: Path) -> "Submission | None":
        try:
            return cls(**json.loads((run_dir / _RECORD).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def write(self, run_dir: Path) -> None:
        write_atomically(run_dir / _RECORD, json.dumps(asdict(self)).encode())


class _OutOfRequeues(BaseException):
    """This is not an Exception, which would count as a failure of the run."""


@dataclass
class SubmittedJob:
    train: Callable[[], Any]  # returns Hydra's JobReturn
    submission: Submission
    run_dir: Path

    def __call__(self) -> int:
        from submitit import JobEnvironment
        from submitit.core.utils import UncompletedJobError

        warning = signal.Signals[f"SIG{JobEnvironment.USR_SIG}"]
        requeue: Any = signal.getsignal(warning)

        def requeue_or_stop(*arguments: Any) -> None:
            try:
                requeue(*arguments)
            except UncompletedJobError:
                raise _OutOfRequeues from None

        signal.signal(warning, requeue_or_stop)
        try:
            exit_code = self.train().return_value
        except _OutOfRequeues:
            say("This job is out of time, and hydra.launcher.max_num_timeout allows no further requeue.")
            exit_code = PAUSED
        if Submission.read(self.run_dir) == self.submission:
            replace(self.submission, exit_code=exit_code).write(self.run_dir)
        return exit_code

    def checkpoint(self) -> Any:
        """Let submitit requeue the job, which it does only if this method exists. The run resumes from its folder."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


class State(Enum):
    QUEUED = "queued"  # or running
    ENDED = "ended"  # by itself, well or badly
    REMOVED = "removed"  # by the scheduler or a user, or so long ago that the queue has forgotten how


_FINAL = dict.fromkeys(("COMPLETED", "FAILED", "OUT_OF_MEMORY"), State.ENDED)
_FINAL |= dict.fromkeys(("CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL", "DEADLINE"), State.REMOVED)


class Slurm:
    name = "slurm"
    has_arrays = True
    longest_poll_seconds = 30.0

    def states(self, submissions: dict[str, Submission], parameters: dict[str, Any]) -> dict[str, State]:
        """Return each job's state by its name, or raise CalledProcessError if Slurm does not answer."""
        command = ["squeue", f"--user={os.getuid()}", "--all", "--states=all", "--array", "--noheader"]
        command.append("--format=%K|%T|%o")
        if clusters := (parameters.get("additional_parameters") or {}).get("clusters"):
            command.append(f"--clusters={clusters}")
        unfiltered = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
        listing = subprocess.run(command, env=unfiltered, capture_output=True, errors="replace", check=True).stdout
        listed = {}
        for index, state, script in (line.split("|", 2) for line in listing.splitlines() if line.count("|") >= 2):
            folder = os.path.basename(os.path.dirname(script))
            listed[folder, int(index) if index.isdigit() else 0] = _FINAL.get(state, State.QUEUED)
        return {job: listed.get((last.name, last.position), State.REMOVED) for job, last in submissions.items()}


class Local:
    """submitit's stand-in for Slurm, which starts a controller process for each job."""

    name = "local"
    has_arrays = False
    longest_poll_seconds = 2.0

    def states(self, submissions: dict[str, Submission], parameters: dict[str, Any]) -> dict[str, State]:
        commands = [process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"])]
        folders = [command[-1] for command in commands if "submitit.local._local" in command]
        alive = {name for folder in folders for name in folder.split("/")}
        return {job: State.QUEUED if last.name in alive else State.ENDED for job, last in submissions.items()}
