"""Everything that a run shows and records: evaluations, the logs, the summary and the progress bar."""

import logging
import platform
from contextlib import ExitStack, closing
from typing import Any

import torch

from rltrain.algorithms.base import Algorithm
from rltrain.config.keys import flatten
from rltrain.config.settings import TRAINING_SCORE
from rltrain.config.stored import write_settings
from rltrain.envs.episode_info import SUCCESS_MEASURES
from rltrain.envs.wrapper_stack import stack_for
from rltrain.errors import InputError, RunError
from rltrain.runs.archive import digest
from rltrain.runs.folder import RunFolder
from rltrain.runs.metrics import MetricsLog, Row, read_rows
from rltrain.seeding import derive_seed
from rltrain.system.machine import allowed_cores, installed_version, processor_name
from rltrain.training.display import Display
from rltrain.training.evaluation import Evaluator, record_video
from rltrain.training.health import Health
from rltrain.training.measures import MissingMeasures, episode_metrics
from rltrain.training.plan import Plan
from rltrain.training.progress import Progress

log = logging.getLogger("rltrain")

SECONDS_BETWEEN_TICKS = 0.5
PACKAGES = ("rltrain", "torch", "gymnasium", "numpy", "mujoco", "ale-py", "hydra-core")


class Monitor:
    def __init__(
        self, plan: Plan, algorithm: Algorithm, folder: RunFolder, steps: int, typed: list[str], stack: ExitStack
    ) -> None:
        """What needs closing is put on `stack`."""
        settings = plan.settings
        self.plan = plan
        self.algorithm = algorithm
        self.folder = folder
        self.evaluator = stack.enter_context(closing(_build_evaluator(plan))) if settings.eval.episodes else None
        shown = flatten(settings.model_dump(include={"seed", "total_steps", "algo", "env", "network", "wrappers"}))
        self.metrics = stack.enter_context(closing(MetricsLog(folder, steps, shown)))
        self.display = stack.enter_context(closing(Display(settings.total_steps, settings.eval.metric)))
        self.missing = MissingMeasures(settings)
        self.health = Health(settings, plan.spaces, read_rows(folder.metrics_file))
        self.ticked = 0.0
        self.compiles = bool(settings.compile)
        gpu = {"gpu": torch.cuda.get_device_name(plan.device)} if plan.device.type == "cuda" else {}
        self.facts: dict[str, Any] = {
            "total_steps": settings.total_steps,
            "typed_keys": typed,
            "versions": {"python": platform.python_version()} | {name: installed_version(name) for name in PACKAGES},
            "hardware": {"cpu": processor_name(), "cores": allowed_cores(), "device": str(plan.device), **gpu},
        }

    def evaluate(self, progress: Progress) -> Row:
        if self.evaluator is None:
            return {}
        settings = self.plan.settings
        steps = progress.steps
        # The seed follows from the step, so a result does not depend on how many evaluations came before.
        seed = derive_seed(settings.seed, "evaluation", steps)
        episodes = self.evaluator.evaluate(self.algorithm, seed, steps)
        if recorder := self.plan.video_recorder:
            path = self.folder.path / "videos" / f"step_{steps:010d}.mp4"
            try:
                record_video(
                    recorder, self.algorithm, path, seed, settings.eval.deterministic, (steps, settings.total_steps)
                )
            except (InputError, RunError) as error:
                log.warning("No video at step %s: %s", f"{steps:,}", str(error).splitlines()[-1])
        rates_success = progress.gives_success or settings.eval.metric in SUCCESS_MEASURES
        results = episode_metrics("eval", episodes, self.plan.spaces, rates_success)
        self.missing.notice(episodes, results, self.evaluator.envs.info_names)
        return results

    def write(self, row: Row) -> None:
        self.metrics.write(row)
        self.health.notice(row)
        self.display.episode_return = row.get("episode/return", self.display.episode_return)
        if "eval/return" in row or TRAINING_SCORE in row:
            self.display.evaluated(row["step"], row)

    def tick(self, progress: Progress, now: float) -> None:
        if self.compiles and not self.algorithm.context.compiler.enabled:  # it failed, so a resume must be eager too
            self.compiles = False
            write_settings(self.folder, self.plan.settings.changed({"compile": False}))
        if now - self.ticked > SECONDS_BETWEEN_TICKS:
            self.ticked = now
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
            "eval_return": progress.eval_return,
            "metric": progress.metric,
            "score": progress.score,
            "inexact_resumes": progress.inexact_resumes,
            "weights_sha256": digest(dict(self.algorithm.state_dict())) if is_saved else None,
        } | self.facts


def _build_evaluator(plan: Plan) -> Evaluator:
    settings = plan.settings
    is_alike = not settings.eval.kwargs and stack_for("eval", settings.wrappers) == plan.source.factory.wrappers
    try:
        return Evaluator(settings, plan.spaces, plan.threads, str(plan.device), is_alike)
    except (InputError, RunError) as error:
        if not error.__cause__:  # a refusal of rltrain's own
            raise
        remedy = "That was a further copy of the env, for evaluation. If there can be only one, add eval.episodes=0."
        raise type(error)(f"{error}\n{remedy}") from error
