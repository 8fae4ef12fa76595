"""Runs the evaluations, and keeps the logs, the summary and the progress bar up to date."""

import logging
import math
import platform
from contextlib import ExitStack, closing
from typing import Any

import torch

from rltrain.algorithms.base import Algorithm
from rltrain.checkpoint.store import Checkpoints
from rltrain.config.settings import TRAINING_SCORE
from rltrain.diagnostics.health import Health
from rltrain.envs.batched.vector import BatchedEnvs
from rltrain.envs.vector import VectorEnv
from rltrain.evaluation.game_scorer import GameScorer
from rltrain.evaluation.measures import MissingMeasures
from rltrain.evaluation.scorer import Scorer
from rltrain.evaluation.videos import TrainingVideos
from rltrain.monitoring.display import Display, final_result
from rltrain.monitoring.hyperparameters import hyperparameters
from rltrain.progress import Progress
from rltrain.resume.remedies import Remedies
from rltrain.resume.variables import variable_checksums
from rltrain.runs.folder import RunFolder
from rltrain.runs.limits import broken_limits, describe_costs
from rltrain.runs.metrics import MetricsLog, Row, read_rows
from rltrain.setup.plan import Plan
from rltrain.state.encoding import digest
from rltrain.system.machine import allowed_cores, installed_version, processor_name
from rltrain.system.terminal import duration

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
        facts: dict[str, Any],
        stack: ExitStack,
    ) -> None:
        """`facts` go into every summary. Whatever needs closing is put on `stack`."""
        settings = plan.settings
        self.plan = plan
        self.algorithm = algorithm
        self.folder = folder
        self.missing = MissingMeasures(settings)
        self.scorer: Scorer | GameScorer | None = None
        if settings.eval.episodes and plan.spaces.seats:
            self.scorer = stack.enter_context(closing(GameScorer(plan, algorithm, folder, self.missing)))
        elif settings.eval.episodes:
            self.scorer = stack.enter_context(closing(Scorer(plan, algorithm, folder, self.missing, progress)))
        self.videos = None
        if isinstance(envs, BatchedEnvs) and envs.factory.is_filmed:
            self.videos = stack.enter_context(closing(TrainingVideos(envs, folder)))
            self.videos.begin(progress.steps)
        self.metrics = stack.enter_context(closing(MetricsLog(folder, progress.steps, hyperparameters(settings))))
        self.display = stack.enter_context(closing(Display(progress.steps, settings.total_steps, settings.eval.metric)))
        self.display.shows_return = settings.has_training_score
        self.health = Health(settings, plan.spaces)
        # A resumed run first reads its earlier rows silently, so that it then warns as an uninterrupted run would.
        for row in read_rows(folder.metrics_file):
            self.health.read(row, progress.scored_since)
        self.ticked_at = 0.0
        gpu = {"gpu": torch.cuda.get_device_name(plan.device)} if plan.device.type == "cuda" else {}
        self.facts = facts | {
            "total_steps": settings.total_steps,
            "offline": plan.algo.is_offline,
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
        finite = {tag: value for tag, value in row.items() if math.isfinite(value)}  # as metrics.jsonl keeps it
        for warning in self.health.read(finite, progress.scored_since).values():
            log.warning("%s", warning)
        if self.plan.settings.has_training_score:
            self.display.reward_per_step = row.get("train/reward_per_step", self.display.reward_per_step)
            self.display.episode_return = row.get("episode/return", self.display.episode_return)
        if "eval/return" in row or TRAINING_SCORE in row:
            costs = describe_costs(progress.costs, self.plan.settings.constraints)
            self.display.evaluated(row["step"], row, progress.deterministic, costs)

    def conclude(self, progress: Progress, remedies: Remedies, has_finished: bool) -> None:
        """Write the final summary, and tell the user the result and what to do next."""
        self.folder.write_summary(self.summary("finished" if has_finished else "stopped", progress))
        self.display.close()
        steps = f"{progress.steps:,}"
        if not has_finished:
            log.info("Stopped and saved at step %s. Continue with: %s", steps, remedies.to_continue())
            return
        for warning in self.health.conclude().values():
            log.warning("%s", warning)
        result = duration(progress.seconds) + final_result(progress, self.display.reward_per_step)
        if limits := self.plan.settings.constraints:
            result += f" ({describe_costs(progress.costs, limits)})"
        if broken := broken_limits(progress.costs, limits):
            log.warning("the final policy has not met the limit on %s. %s", " and ".join(broken), self._fallback())
        log.info("Finished %s steps in %s. Next: %s", steps, result, remedies.to_use_policy())

    def _fallback(self) -> str:
        steps = Checkpoints(self.folder.checkpoints).best_within_limits(self.plan.settings.model_dump())
        if steps is None:
            return "No checkpoint has met the constraints. Check that a policy can, or raise total_steps."
        return f"The best checkpoint, of step {steps:,}, has met the constraints, so eval, export and load use that."

    def tick(self, progress: Progress, now: float) -> None:
        if now - self.ticked_at > SECONDS_BETWEEN_TICKS:
            self.ticked_at = now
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
            "costs": progress.costs,
            "broken_limits": broken_limits(progress.costs, self.plan.settings.constraints),
            "scored_since": progress.scored_since,
            "deterministic": self.plan.settings.eval.is_deterministic(progress.deterministic),
            "inexact_resumes": progress.inexact_resumes,
            "changes": progress.changes,
            "weights_sha256": digest(dict(self.algorithm.state_dict())) if is_saved else None,
        } | self.facts
