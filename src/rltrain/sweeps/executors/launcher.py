"""Runs jobs through one of Hydra's launchers, such as joblib's."""

import time
from pathlib import Path

from hydra.plugins.launcher import Launcher

from rltrain.config.overrides import spell
from rltrain.sweeps.board import Board
from rltrain.sweeps.jobs import Job
from rltrain.system.terminal import counted, say


class HydraLauncher:
    def __init__(self, launcher: Launcher, root: Path, batch_size: int | None) -> None:
        self.launcher = launcher
        self.root = root
        self.batch_size = batch_size
        self.launched = 0

    def run(self, jobs: list[Job]) -> int:
        """Run the jobs and return 0, since a launcher's jobs stop one by one and never as a whole."""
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
                if job.folder.read_summary().get("status") == "running" or code in (1, 2):
                    record_failure(job, self.root)
                board.change(job, job.folder.status())
        return 0

    def _launch(self, batch: list[Job]) -> list[int | None]:
        lines = [overrides_of(job) for job in batch]
        self.launched += len(batch)
        try:
            return [result.return_value for result in self.launcher.launch(lines, self.launched - len(batch))]
        except Exception as error:
            # A launcher gives up at the first job that dies hard, while the others are still at work.
            say(f"The launcher raised {type(error).__name__}: {str(error).strip().splitlines()[0]}", "red")
            while any(job.folder.is_locked() for job in batch):
                time.sleep(1)
            return [None] * len(batch)


def overrides_of(job: Job) -> list[str]:
    return [*job.overrides, f"run_dir={spell(str(job.folder.path.resolve()))}"]


def record_failure(job: Job, logs: Path) -> None:
    """Mark a job as failed in its summary, if it died before it could do that itself."""
    summary = job.folder.read_summary()
    if not (summary.get("status") == "failed" or job.is_finished() or job.folder.is_locked()):
        error = f"the job's process failed; the launcher's log is in {logs}"
        job.folder.write_summary(summary | {"status": "failed", "error": error})
