"""A job that submitit runs, and the record of its submission that it and the sweep share."""

import json
import signal
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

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
