"""Runs jobs on this machine, each in its own process with its share of the cores and GPUs."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from contextlib import nullcontext, suppress
from dataclasses import replace
from multiprocessing.connection import Pipe, wait
from typing import IO

import torch

from rltrain.sweeps.board import Board
from rltrain.sweeps.executors import job_process
from rltrain.sweeps.jobs import Job
from rltrain.system.exit_codes import ERROR_CODES, PAUSED, SIGNALLED
from rltrain.system.machine import allowed_cores
from rltrain.system.signals import STOP_SIGNALS, Signals
from rltrain.system.terminal import WARNING

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_SECONDS_TO_UNLOCK = 10


class _Parent:
    """The process that forks one slot's jobs.

    Libraries read variables as they load, so it serves only the jobs that have the `variables` that it started with.
    """

    def __init__(self, variables: dict[str, str]) -> None:
        self.variables = variables
        self.output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self.errors = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self.connection, theirs = Pipe()
        # It has its own process group, so Ctrl-C reaches only the sweep, which passes it on once.
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", job_process.__name__],
                stdin=theirs.fileno(),
                stdout=self.output,
                stderr=self.errors,
                env=variables,
                process_group=0,
            )

    def send(self, message: bytes) -> None:
        with suppress(OSError):  # `exit_code` reports a parent that has died
            self.connection.send_bytes(message)

    def exit_code(self) -> int | None:
        """Return the job's exit code, or the parent's own if it has died, or None while the job is running."""
        with suppress(EOFError, OSError):
            if self.connection.poll():
                return self.connection.recv()
        return self.process.poll()

    def kill(self) -> None:
        """Kill the parent and its job."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> None:
        """End the parent. If it has a job, that saves and stops first."""
        for stream in (self.connection, self.output, self.errors):
            stream.close()
        self.process.wait()


def _close_all(parents: dict[int, _Parent]) -> None:
    for parent in parents.values():
        parent.connection.close()  # so that they all end at once
    for parent in parents.values():
        parent.close()


def _take_text(file: IO[bytes]) -> str:
    """Return what the file holds, and empty it for the next job."""
    file.seek(0)
    text = file.read().decode(errors="replace")
    file.seek(0)
    file.truncate()
    return text


class _Process:
    def __init__(self, job: Job, parent: _Parent, cores: int, minutes: float | None) -> None:
        self.job = job
        self.parent = parent
        self.was_told_to_stop = False
        settings = job.request.settings.changed({"run_dir": str(job.folder.path), "max_minutes": minutes})
        parent.send(pickle.dumps((replace(job.request, settings=settings), cores)))

    def stop(self) -> None:
        if not self.was_told_to_stop:
            self.was_told_to_stop = True
            self.parent.send(job_process.STOP)

    def warnings(self) -> list[str]:
        """Return the warnings that the process printed. Call it once, after the process has ended."""
        return [line.strip() for line in _take_text(self.parent.output).split("\n") if line.startswith(WARNING)]

    def collect(self, code: int) -> str:
        """Return the job's state after its process has ended, and record a failure in its log and summary."""
        folder = self.job.folder
        if self.parent.process.poll() is not None:  # the job may outlive its parent, if only by a moment
            self.parent.connection.close()
            deadline = time.monotonic() + _SECONDS_TO_UNLOCK
            while folder.is_locked() and time.monotonic() < deadline:
                time.sleep(0.05)
        output = _take_text(self.parent.errors).strip()
        if code == 0 and self.job.is_finished():
            return "finished"
        summary = folder.read_summary()
        was_asked_to_stop = code == PAUSED or code - SIGNALLED in STOP_SIGNALS or -code in STOP_SIGNALS
        if was_asked_to_stop and summary.get("status") != "running":
            return "stopped"
        if folder.is_locked():  # another process is training there, so only that one may write
            return "stopped"
        cause = f"killed by {signal.Signals(-code).name}" if code < 0 else f"the process exited with code {code}"
        if summary.get("status") == "failed" and code == 1 and summary.get("error") and summary["error"] in output:
            cause = summary["error"]
        elif code in ERROR_CODES and output:
            cause = output.removeprefix("rltrain: ")
        with suppress(OSError):
            with folder.log_file.open("a") as log:
                log.write(f"{output}\nThe job failed: {cause.splitlines()[-1]}\n")
            folder.write_summary(summary | {"status": "failed", "error": cause})
        return "failed"


class Pool:
    """Runs `size` jobs at a time. `max_minutes` limits the whole sweep, like a scheduler's time limit."""

    def __init__(self, size: int, max_minutes: float | None) -> None:
        self.size = size
        self.cores = max(1, allowed_cores() // size)
        self.deadline = None if max_minutes is None else time.monotonic() + 60 * max_minutes
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count()))))
        self.gpus = [gpu for gpu in visible.split(",") if gpu]
        self.parents: dict[int, _Parent] = {}  # by slot. They outlast `run`, which a search calls many times
        weakref.finalize(self, _close_all, self.parents)

    def _parent_for(self, job: Job, slot: int) -> _Parent:
        settings = job.request.settings
        threads = self.cores if settings.threads == "auto" else settings.threads
        variables = os.environ | dict.fromkeys(_THREAD_VARIABLES, str(threads))
        if self.gpus and settings.device in ("auto", "cuda"):
            variables["CUDA_VISIBLE_DEVICES"] = self.gpus[slot % len(self.gpus)]
        variables |= job.variables
        if parent := self.parents.get(slot):
            if parent.variables == variables and parent.process.poll() is None:
                return parent
            parent.close()
        self.parents[slot] = _Parent(variables)
        return self.parents[slot]

    def run(self, jobs: list[Job]) -> int:
        """Run the jobs, and return the exit code of what cut the jobs short, or 0 if nothing did."""
        slots: dict[int, _Process] = {}
        board = Board(jobs)
        waiting = board.waiting
        with Signals() as signals, board.live or nullcontext():
            try:
                while True:
                    minutes = None if self.deadline is None else (self.deadline - time.monotonic()) / 60
                    exit_code = PAUSED if minutes is not None and minutes <= 0 else 0
                    if signals.stop:
                        exit_code = SIGNALLED + signals.stop
                    for slot, process in list(slots.items()):
                        if (code := process.parent.exit_code()) is not None:
                            board.relay(process.job, process.warnings())
                            board.change(process.job, slots.pop(slot).collect(code))
                        elif exit_code:
                            process.stop()
                    while waiting and not exit_code and len(slots) < self.size:
                        slot = min(set(range(self.size)) - set(slots))
                        job = waiting.pop(0)
                        board.change(job, "running")
                        slots[slot] = _Process(job, self._parent_for(job, slot), self.cores, minutes)
                    if not slots:
                        return exit_code
                    board.refresh()
                    wait([process.parent.connection for process in slots.values()], 0.05)
            except KeyboardInterrupt:
                for process in slots.values():
                    process.parent.kill()
                raise
