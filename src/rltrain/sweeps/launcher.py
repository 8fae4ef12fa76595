"""Runs jobs through one of Hydra's launchers, such as submitit's."""

import time
from pathlib import Path

from hydra.core.plugins import Plugins
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from rltrain.config.overrides import quote
from rltrain.sweeps.board import Board
from rltrain.sweeps.jobs import Job
from rltrain.system.terminal import say


class HydraLauncher:
    def __init__(
        self, context: HydraContext, task: TaskFunction, config: DictConfig, root: Path, batch_size: int | None
    ) -> None:
        config.hydra.sweep.dir = str(root.resolve())
        self.launcher = Plugins.instance().instantiate_launcher(context, task, config)
        self.batch_size = batch_size
        self.launched = 0

    def run(self, jobs: list[Job]) -> int:
        """Returns 0: a launcher's jobs stop one by one, never as a whole."""
        board = Board(jobs)
        waiting = [job for job in jobs if board.states[job.name] == "waiting"]
        for job in [job for job in waiting if job.folder.is_locked()]:
            say(f"{job.name} is training in another process, so it is not submitted again.")
            waiting.remove(job)
        while waiting:
            size = self.batch_size or len(waiting)
            batch = waiting[:size]
            waiting = waiting[size:]
            say(f"Submitting {len(batch)} jobs to {type(self.launcher).__name__}.")
            codes = self._launch(batch)
            for job, code in zip(batch, codes):
                summary = job.folder.read_summary()
                died = summary.get("status") == "running" or code in (1, 2)
                is_settled = summary.get("status") == "failed" or job.is_finished() or job.folder.is_locked()
                if died and not is_settled:
                    error = "the job's process failed; see the launcher's log in the sweep's folder"
                    job.folder.write_summary(summary | {"status": "failed", "error": error})
                board.change(job, job.folder.status())
        return 0

    def _launch(self, batch: list[Job]) -> list[int | None]:
        lines = [[*job.overrides, f"run_dir={quote(str(job.folder.path.resolve()))}"] for job in batch]
        self.launched += len(batch)
        try:
            return [result.return_value for result in self.launcher.launch(lines, self.launched - len(batch))]
        except Exception as error:
            # A launcher gives up at the first job that dies hard, while the others are still at work.
            say(f"The launcher raised {type(error).__name__}: {str(error).strip().splitlines()[0]}", "red")
            while any(job.folder.is_locked() for job in batch):
                time.sleep(1)
            return [None] * len(batch)
