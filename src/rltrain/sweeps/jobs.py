"""One job of a sweep, and what its folder says about it."""

import shlex
from dataclasses import dataclass, field

from rltrain.config.request import Request, continue_with, has_finished
from rltrain.config.stored import read_settings, write_settings
from rltrain.resume.variables import ENV_SET, record_of
from rltrain.runs.folder import RunFolder
from rltrain.runs.metrics import rows_with


@dataclass
class Job:
    overrides: list[str]
    request: Request
    varied: dict[str, str]  # its values of the swept keys, as the user wrote them
    folder: RunFolder
    name: str  # the folder's path within the sweep's
    variables: dict[str, str] = field(default_factory=dict)  # from hydra.job.env_set

    def prepare_folder(self) -> None:
        """Store the settings before the job starts, so that it is found again whatever happens to it."""
        if not self.folder.holds_run():
            self.folder.path.mkdir(parents=True, exist_ok=True)
            write_settings(self.folder, self.request.settings)
        if not self.folder.read_summary():
            facts = {
                "typed_keys": sorted(self.request.explicit_keys),
                ENV_SET: record_of(self.request.env_set, self.variables),
            }
            self.folder.write_summary({"status": "stopped", "steps": 0} | facts)

    @property
    def goal(self) -> int:
        settings = self.request.settings
        return min(settings.total_steps, settings.stop_at_step or settings.total_steps)

    def has_begun(self) -> bool:
        return any(self.folder.checkpoints.glob("step_*.safetensors"))

    def scores(self) -> list[tuple[int, float]]:
        """Return the step and value of each logged score, by the metric that this command asks for."""
        tag = self.request.settings.score_tag
        return [(row["step"], row[tag]) for row in rows_with(self.folder.metrics_file, tag)]

    def last_score(self) -> float | None:
        return scores[-1][1] if (scores := self.scores()) else None

    def final_score(self) -> float | None:
        """Return the score of the final evaluation, or None if the job is unfinished or that gave no score."""
        if not self.is_finished() or not (scores := self.scores()):
            return None
        step, score = scores[-1]
        is_stale = self.request.settings.eval.episodes and step < self.folder.read_summary()["steps"]
        return None if is_stale else score

    def has_failed(self) -> bool:
        """Return whether the job crashed, was killed, or finished without a score."""
        if self.is_finished():
            return self.final_score() is None
        is_alive = self.folder.is_locked()
        status = self.folder.read_summary().get("status")
        return status == "failed" or (status == "running" and not is_alive)

    def is_finished(self) -> bool:
        summary = self.folder.read_summary()
        if summary.get("status") != "finished":
            return False
        return has_finished(continue_with(read_settings(self.folder), self.request), summary)


def describe(varied: dict[str, str]) -> str:
    return " ".join(shlex.quote(f"{key}={value}") for key, value in varied.items())
