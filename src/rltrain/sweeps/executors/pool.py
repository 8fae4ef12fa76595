"""Runs jobs on this machine, each in its own process with its share of the cores and GPUs."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext, suppress
from dataclasses import replace

import torch

from rltrain.sweeps.board import Board
from rltrain.sweeps.jobs import Job
from rltrain.system.exit_codes import ERROR_CODES, PAUSED, SIGNALLED
from rltrain.system.machine import allowed_cores
from rltrain.system.signals import STOP_SIGNALS, Signals
from rltrain.system.terminal import WARNING

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class _Process:
    def __init__(self, job: Job, cores: int, gpu: str | None, minutes: float | None) -> None:
        self.job = job
        self.was_told_to_stop = False
        settings = job.request.settings.changed({"run_dir": str(job.folder.path), "max_minutes": minutes})
        variables = dict.fromkeys(_THREAD_VARIABLES, str(cores if settings.threads == "auto" else settings.threads))
        if gpu is not None and settings.device in ("auto", "cuda"):
            variables["CUDA_VISIBLE_DEVICES"] = gpu
        self.output = tempfile.TemporaryFile()  # noqa: SIM115
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115
        # The job has its own process group, so Ctrl-C reaches only the sweep, which passes it on once.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "rltrain.sweeps.executors.job_process"],
            stdin=subprocess.PIPE,
            stdout=self.output,
            stderr=self.errors,
            env=os.environ | variables | job.variables,
            process_group=0,
            bufsize=0,
        )
        assert self.process.stdin is not None
        self.pipe = self.process.stdin
        with suppress(BrokenPipeError):
            self.pipe.write(pickle.dumps((replace(job.request, settings=settings), cores)))

    def stop(self) -> None:
        if not self.was_told_to_stop:
            self.was_told_to_stop = True
            self.process.terminate()

    def warnings(self) -> list[str]:
        """Return the warnings that the process printed. Call it once, after the process has ended."""
        with self.output:
            self.output.seek(0)
            return [line.decode(errors="replace").strip() for line in self.output if line.startswith(WARNING.encode())]

    def collect(self) -> str:
        """Return the job's state after its process has ended, and record a failure in its log and summary."""
        code = self.process.wait()
        folder = self.job.folder
        self.pipe.close()
        with self.errors:
            self.errors.seek(0)
            output = self.errors.read().decode(errors="replace").strip()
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
                        if process.process.poll() is not None:
                            board.relay(process.job, process.warnings())
                            board.change(process.job, slots.pop(slot).collect())
                        elif exit_code:
                            process.stop()
                    while waiting and not exit_code and len(slots) < self.size:
                        slot = min(set(range(self.size)) - set(slots))
                        job = waiting.pop(0)
                        board.change(job, "running")
                        gpu = self.gpus[slot % len(self.gpus)] if self.gpus else None
                        slots[slot] = _Process(job, self.cores, gpu, minutes)
                    if not slots:
                        return exit_code
                    board.refresh()
                    time.sleep(0.05)
            except KeyboardInterrupt:
                for process in slots.values():
                    process.process.kill()
                raise
