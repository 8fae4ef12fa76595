"""One job of a sweep, and what its folder says about it."""

import shlex
from dataclasses import dataclass, field

from rltrain.config.request import Request, may_change
from rltrain.config.stored import read_settings, write_settings
from rltrain.resume.continuation import continue_with, has_finished
from rltrain.resume.variables import ENV_SET, record_of
from rltrain.runs.folder import RunFolder
from rltrain.runs.limits import violation
from rltrain.runs.metrics import rows_with
from rltrain.sweeps.folders import Place


@dataclass
class Job:
    overrides: list[str]  # a launcher composes the job again from these
    request: Request
    place: Place
    variables: dict[str, str]  # from hydra.job.env_set
    folder: RunFolder = field(init=False)  # this and the name are set once the sweep is open
    name: str = field(init=False)  # the folder's path within the sweep's

    def prepare_folder(self) -> None:
        """Store the settings before the job starts, so that it is found again whatever happens to it."""
        if not self.folder.holds_run():
            self.folder.path.mkdir(parents=True, exist_ok=True)
            write_settings(self.folder, self.request.settings)
        if not self.folder.read_summary():
            facts = {
                "typed_keys": sorted(self.request.explicit_keys),
                "wrapper_stack": self.request.stack,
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

    def violations(self) -> dict[int, float]:
        """Return, by the step of each logged score, how far the policy then broke the constraints."""
        settings = self.request.settings
        rows = rows_with(self.folder.metrics_file, settings.score_tag)
        return {row["step"]: violation(settings.costs_in(row), settings.constraints) for row in rows}

    def lacks_final_score(self) -> bool:
        """Return whether the job has finished, but its final evaluation gave no score."""
        if not (self.is_finished() and self.request.settings.eval.episodes):
            return False
        return self.folder.read_summary()["steps"] not in dict(self.scores())

    def is_finished(self) -> bool:
        summary = self.folder.read_summary()
        if summary.get("status") != "finished":
            return False
        limits = filter(may_change, self.request.explicit_keys)
        return has_finished(continue_with(read_settings(self.folder), self.request, limits), summary)


def describe(varied: dict[str, str]) -> str:
    return " ".join(shlex.quote(f"{key}={value}") for key, value in varied.items())
