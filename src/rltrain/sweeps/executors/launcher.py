"""Runs jobs through one of Hydra's launchers, such as joblib's or submitit's."""

import itertools
import subprocess
import time
import uuid
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.singleton import Singleton

from rltrain.config.overrides import spell
from rltrain.errors import RunError
from rltrain.runs.locks import hold_lock
from rltrain.sweeps.board import Board
from rltrain.sweeps.executors.queues import Local, Slurm, State, Submission, SubmittedJob
from rltrain.sweeps.jobs import Job
from rltrain.system.exit_codes import ERROR_CODES
from rltrain.system.terminal import counted, say

_PLUGIN = "hydra_plugins.hydra_submitit_launcher.submitit_launcher"
QUEUES: dict[str, Slurm | Local] = {f"{_PLUGIN}.SlurmLauncher": Slurm(), f"{_PLUGIN}.LocalLauncher": Local()}
SHORTEST_POLL_SECONDS = 0.5


class HydraLauncher:
    def __init__(self, launcher: Any, root: Path, batch_size: int | None) -> None:
        self.launcher = launcher
        self.root = root
        self.batch_size = batch_size
        self.numbers = itertools.count()

    def run(self, jobs: list[Job]) -> int:
        """Run the jobs. Always return 0, since each job's outcome is in its folder."""
        board = Board(jobs)
        waiting = board.waiting
        for job in [job for job in waiting if job.folder.is_locked()]:
            say(f"{job.name} is training in another process, so it is not submitted again.")
            waiting.remove(job)
        while waiting:
            size = self.batch_size or len(waiting)
            batch, waiting = waiting[:size], waiting[size:]
            say(f"Submitting {counted(len(batch), 'job')} to {type(self.launcher).__name__}.")
            codes = self._launch(batch)
            for job, code in zip(batch, codes):
                if job.folder.read_summary().get("status") == "running" or code in ERROR_CODES:
                    _record_failure(job, self.root)
                board.change(job, job.folder.status())
        return 0

    def _launch(self, batch: list[Job]) -> list[int | None]:
        first, *_ = [next(self.numbers) for _ in batch]
        try:
            return [result.return_value for result in self.launcher.launch(list(map(_overrides_of, batch)), first)]
        except Exception as error:
            # A launcher gives up at the first job that dies hard, while the others are still at work.
            say(f"The launcher raised {type(error).__name__}: {str(error).strip().splitlines()[0]}", "red")
            while any(job.folder.is_locked() for job in batch):
                time.sleep(1)
            return [None] * len(batch)


def _overrides_of(job: Job) -> list[str]:
    return [*job.overrides, f"run_dir={spell(str(job.folder.path.resolve()))}"]


def _record_failure(job: Job, logs: Path) -> None:
    """Mark a job as failed in its summary, if it died before it could do that itself."""
    summary = job.folder.read_summary()
    if not (summary.get("status") == "failed" or job.is_finished() or job.folder.is_locked()):
        error = f"the job's process failed; the launcher's log is in {logs}"
        job.folder.write_summary(summary | {"status": "failed", "error": error})


class Submitter(HydraLauncher):
    """Runs jobs through Hydra's submitit launchers, and never has two in the queue for one run.

    Their `launch` gives up at the first job that dies and keeps no record, so only their settings and jobs are used.
    """

    def __init__(self, launcher: Any, root: Path, batch_size: int | None, queue: Slurm | Local) -> None:
        super().__init__(launcher, root, batch_size)
        self.queue = queue
        self.logs: dict[str, Path] = {}  # the log folder of each job that this command has submitted

    def run(self, jobs: list[Job]) -> int:
        board = Board(jobs)
        waiting = board.waiting
        try:
            while waiting:
                with hold_lock(self.root / ".submit.lock", f"another command is submitting in {self.root}.", 600):
                    states = self._states(waiting)
                    busy = [job for job in waiting if states[job.name] is State.QUEUED]
                    idle = [job for job in waiting if states[job.name] is not State.QUEUED and not job.is_finished()]
                    batch = idle[: self.batch_size]
                    if busy:
                        say(f"Jobs that are queued or training already are not submitted again: {len(busy)}.")
                    self._submit(batch)
                waiting = idle[len(batch) :]
                # A job that an earlier command submitted with a smaller budget is followed by another.
                waiting += [job for job in busy if (last := Submission.read(job.folder.path)) and last.goal < job.goal]
                waiting += [job for job in self._wait_for(busy + batch, board) if job not in waiting]
        except KeyboardInterrupt:
            say("Jobs that are in the queue stay there. The same command waits for them again.")
            raise
        return 0

    def _submit(self, jobs: list[Job]) -> None:
        if not jobs:
            return
        say(f"Submitting {counted(len(jobs), 'job')} to {type(self.launcher).__name__}.")
        for array in [jobs] if self.queue.has_arrays else [[job] for job in jobs]:
            name = uuid.uuid4().hex[:12]
            tasks = []
            for position, job in enumerate(array):
                submission = Submission(self.queue.name, name, position, job.goal)
                submission.write(job.folder.path)
                number = next(self.numbers)
                arguments = _overrides_of(job), "hydra.sweep.dir", number, f"job_id_for_{number}", Singleton.get_state()
                tasks.append(SubmittedJob(partial(self.launcher, *arguments), submission, job.folder.path.resolve()))
            try:
                submitted = self._executor(name).submit_array(tasks)
            except RuntimeError as error:  # sbatch refused the jobs, or is not installed
                raise RunError(
                    f"the jobs could not be submitted: {str(error).strip()}\n"
                    "Mend that or the hydra.launcher settings, and run the command again."
                ) from error
            for job, handle in zip(array, submitted):
                self.logs[job.name] = handle.paths.stdout.parent
                say(f"queued    {job.name} as job {handle.job_id}")

    def _executor(self, submission: str) -> Any:
        from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf
        from submitit import AutoExecutor
        from submitit.core.utils import JobPaths

        common = {field.name for field in fields(BaseQueueConf)}
        prefix = f"{self.queue.name}_"
        parameters = {key if key in common else prefix + key: value for key, value in self.launcher.params.items()}
        pattern = Path(parameters.pop("submitit_folder")).expanduser().absolute()
        fixed_part = JobPaths.get_first_id_independent_folder(pattern)
        requeues = {key: parameters.pop(key) for key in [f"{prefix}max_num_timeout"] if key in parameters}
        executor = AutoExecutor(fixed_part / submission / pattern.relative_to(fixed_part), self.queue.name, **requeues)
        executor.update_parameters(**parameters)
        return executor

    def _states(self, jobs: list[Job]) -> dict[str, State]:
        """Return each job's state by its name. A run that is training counts as queued, whoever started it."""
        latest = {job.name: Submission.read(job.folder.path) for job in jobs}
        submissions = {name: last for name, last in latest.items() if last and last.queue == self.queue.name}
        states = dict.fromkeys(latest, State.REMOVED)
        for attempt in itertools.count():
            try:
                states |= self.queue.states(submissions, self.launcher.params) if submissions else {}
                break
            except subprocess.CalledProcessError as error:
                if not attempt:
                    say(f"Waiting for the queue to answer: {error.stderr.strip()}", "yellow")
                time.sleep(min(SHORTEST_POLL_SECONDS * attempt, self.queue.longest_poll_seconds))
        return states | {job.name: State.QUEUED for job in jobs if job.folder.is_locked()}

    def _wait_for(self, jobs: list[Job], board: Board) -> list[Job]:
        """Wait for the jobs. Return the dead ones that an earlier command submitted, to submit them again."""
        orphans = []
        began = time.monotonic()
        while jobs:
            pause = (time.monotonic() - began) / 20
            time.sleep(min(max(pause, SHORTEST_POLL_SECONDS), self.queue.longest_poll_seconds))
            states = self._states(jobs)
            for job in jobs:
                if states[job.name] is State.QUEUED:
                    continue
                submission = Submission.read(job.folder.path)
                exit_code = submission and submission.exit_code
                died = exit_code is None and states[job.name] is State.ENDED
                if died and job.name not in self.logs:
                    orphans.append(job)
                    continue
                if died or exit_code in ERROR_CODES:
                    _record_failure(job, self.logs.get(job.name, self.root))
                board.change(job, job.folder.status())
            jobs = [job for job in jobs if states[job.name] is State.QUEUED]
        return orphans
