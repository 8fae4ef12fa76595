"""Finds the state of the jobs that were given to submitit, even if the command that submitted them is gone.

A job is found by the name of its submission's folder, which is chosen and recorded before anything is submitted.
submitit's own way needs the job's id, which a kill can lose, and Slurm's accounting, which not every cluster has.
"""

import os
import subprocess
from enum import Enum
from typing import Any

import psutil

from rltrain.sweeps.executors.submitted_job import Submission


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
