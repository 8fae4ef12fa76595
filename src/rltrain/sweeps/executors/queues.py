"""Finds the state of the jobs that were given to submitit, even if the command that submitted them is gone.

A job is found by the name of its submission's folder, which is chosen and recorded before anything is submitted.
submitit's own way needs the job's id, which a kill can lose, and Slurm's accounting, which not every cluster has.
"""

import os
import subprocess
from enum import Enum
from typing import Any, NamedTuple

import psutil


class Ticket(NamedTuple):
    submission: str
    position: int  # in the submission's job array


class State(Enum):
    QUEUED = "queued"  # or running
    ENDED = "ended"  # by itself, well or badly
    REMOVED = "removed"  # by the scheduler or a user, or so long ago that the queue has forgotten how


class Slurm:
    name = "slurm"
    has_arrays = True
    longest_poll_seconds = 30.0

    _FINAL = dict.fromkeys(("COMPLETED", "FAILED", "OUT_OF_MEMORY"), State.ENDED) | dict.fromkeys(
        ("CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL", "DEADLINE"), State.REMOVED
    )

    def __init__(self, parameters: dict[str, Any]) -> None:
        self.clusters = (parameters.get("additional_parameters") or {}).get("clusters")

    def states(self, tickets: set[Ticket]) -> dict[Ticket, State]:
        """Return each job's state, or raise CalledProcessError if Slurm does not answer."""
        command = ["squeue", f"--user={os.getuid()}", "--all", "--states=all", "--array", "--noheader"]
        command += ["--format=%K|%T|%o", *([f"--clusters={self.clusters}"] if self.clusters else [])]
        unfiltered = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
        listing = subprocess.run(command, env=unfiltered, capture_output=True, errors="replace", check=True).stdout
        states = dict.fromkeys(tickets, State.REMOVED)
        for line in listing.splitlines():
            if line.count("|") >= 2:
                index, state, script = line.split("|", 2)
                ticket = Ticket(os.path.basename(os.path.dirname(script)), int(index) if index.isdigit() else 0)
                if ticket in tickets:
                    states[ticket] = self._FINAL.get(state, State.QUEUED)
        return states


class Local:
    """submitit's stand-in for Slurm, which starts a controller process for each job."""

    name = "local"
    has_arrays = False
    longest_poll_seconds = 2.0

    def __init__(self, parameters: dict[str, Any]) -> None:
        pass

    def states(self, tickets: set[Ticket]) -> dict[Ticket, State]:
        commands = [process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"])]
        folders = [command[-1] for command in commands if "submitit.local._local" in command]
        alive = {name for folder in folders for name in folder.split("/")}
        return {ticket: State.QUEUED if ticket.submission in alive else State.ENDED for ticket in tickets}
