"""Everything that a run shows and records: evaluations, the logs, the summary and the progress bar."""

import logging
import math
import platform
from contextlib import ExitStack, closing
from typing import Any

import torch

from rltrain.algorithms.base import Algorithm
from rltrain.checkpoint.archive import digest
from rltrain.config.settings import TRAINING_SCORE
from rltrain.diagnostics.health import Health
from rltrain.envs.batched.vector import BatchedEnvs
from rltrain.envs.vector import VectorEnv
from rltrain.evaluation.measures import MissingMeasures
from rltrain.evaluation.scorer import Scorer
from rltrain.evaluation.videos import TrainingVideos
from rltrain.monitoring.display import Display
from rltrain.monitoring.hyperparameters import hyperparameters
from rltrain.progress import Progress
from rltrain.resume.variable_changes import variable_checksums
from rltrain.runs.folder import RunFolder
from rltrain.runs.metrics import MetricsLog, Row, read_rows
from rltrain.setup.plan import Plan
from rltrain.system.machine import allowed_cores, installed_version, processor_name

log = logging.getLogger("rltrain")

SECONDS_BETWEEN_TICKS = 0.5
PACKAGES = ("rltrain", "torch", "gymnasium", "numpy", "mujoco", "ale-py", "hydra-core")


class Monitor:
    def __init__(
        self,
        plan: Plan,
        algorithm: Algorithm,
        envs: VectorEnv,
        folder: RunFolder,
        progress: Progress,
        typed: list[str],
        stack: ExitStack,
    ) -> None:
        """What needs closing is put on `stack`."""
        settings = plan.settings
        self.plan = plan
        self.algorithm = algorithm
        self.folder = folder
        self.missing = MissingMeasures(settings)
        self.scorer = None
        if settings.eval.episodes:
            self.scorer = stack.enter_context(closing(Scorer(plan, algorithm, folder, self.missing)))
        self.videos = None
        if isinstance(envs, BatchedEnvs) and envs.factory.is_filmed:
            self.videos = stack.enter_context(closing(TrainingVideos(envs, folder)))
            self.videos.begin(progress.steps)
        shown = hyperparameters(settings)
        self.metrics = stack.enter_context(closing(MetricsLog(folder, progress.steps, shown)))
        self.display = stack.enter_context(closing(Display(settings.total_steps, settings.eval.metric)))
        self.health = Health(settings, plan.spaces)
        # A resumed run reads its earlier rows in silence, so that it says what an unbroken one would.
        for row in read_rows(folder.metrics_file):
            self.health.read(row, progress.scored_since)
        self.ticked = 0.0
        gpu = {"gpu": torch.cuda.get_device_name(plan.device)} if plan.device.type == "cuda" else {}
        self.facts: dict[str, Any] = {
            "total_steps": settings.total_steps,
            "typed_keys": typed,
            "variables": variable_checksums(settings, folder, has_begun=progress.steps > 0),
            "versions": {"python": platform.python_version()} | {name: installed_version(name) for name in PACKAGES},
            "hardware": {"cpu": processor_name(), "cores": allowed_cores(), "device": str(plan.device), **gpu},
        }

    def evaluate(self, progress: Progress) -> Row:
        if self.videos:
            self.videos.begin(progress.steps)
        return self.scorer.evaluate(progress) if self.scorer else {}

    def write(self, row: Row, progress: Progress) -> None:
        self.metrics.write(row)
        for warning in self.health.read(_finite(row), progress.scored_since).values():
            log.warning("%s", warning)
        self.display.reward_per_step = row.get("train/reward_per_step", self.display.reward_per_step)
        self.display.episode_return = row.get("episode/return", self.display.episode_return)
        if "eval/return" in row or TRAINING_SCORE in row:
            self.display.evaluated(row["step"], row, progress.deterministic)

    def conclude(self) -> None:
        """Say what is wrong with a run that has finished."""
        for warning in self.health.conclude().values():
            log.warning("%s", warning)

    def tick(self, progress: Progress, now: float) -> None:
        if now - self.ticked > SECONDS_BETWEEN_TICKS:
            self.ticked = now
            if self.videos:
                self.videos.save_if_finished()
            self.display.progress(progress.steps)
            self.folder.write_summary(self.summary("running", progress))

    def summary(self, status: str, progress: Progress, error: str | None = None) -> dict[str, Any]:
        is_saved = status in ("finished", "stopped") and error is None
        return {
            "status": status,
            "error": error,
            "steps": progress.steps,
            "seconds": progress.seconds,
            "steps_per_second": progress.steps / progress.seconds if progress.seconds else 0.0,
            "seconds_left": self.display.seconds_left(progress.steps) if status == "running" else None,
            "episode_return": self.display.episode_return,
            "reward_per_step": self.display.reward_per_step,
            "eval_return": progress.eval_return,
            "metric": progress.metric,
            "score": progress.score,
            "scored_since": progress.scored_since,
            "deterministic": self.plan.settings.eval.is_deterministic(progress.deterministic),
            "inexact_resumes": progress.inexact_resumes,
            "weights_sha256": digest(dict(self.algorithm.state_dict())) if is_saved else None,
        } | self.facts


def _finite(row: Row) -> Row:
    """Return what metrics.jsonl keeps of the row."""
    return {tag: value for tag, value in row.items() if math.isfinite(value)}
