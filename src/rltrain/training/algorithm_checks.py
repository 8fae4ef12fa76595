"""Tests an algorithm for faults that silently spoil compiling or resuming.

Each short run has its own process, as a real resume has: state in a class or a module would survive in a shared one.
"""

import io
import math
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.callbacks.base import Callback
from rltrain.callbacks.run import Run
from rltrain.compile.compiler import missing_compiler
from rltrain.config.request import Request
from rltrain.envs.checks import Finding
from rltrain.errors import RunError
from rltrain.runtime.devices import choose_device
from rltrain.system.terminal import WARNING
from rltrain.training.launch import launch
from rltrain.training.start import Caller

ROLLOUTS = 6
UPDATES = 12  # for an algorithm that learns from replay
# The upper limits of these keys, unless the user has set them.
_LIMITS = {"horizon": 16, "batch_size": 16, "epochs": 2, "warmup_steps": 64, "random_steps": 64, "buffer_size": 2000}
_TRIAL_SETTINGS: dict[str, Any] = {
    "threads": 1,
    "max_minutes": None,
    "stop_at": None,
    "stop_at_return": None,
    "stop_at_step": None,
    "eval.episodes": 0,
    "eval.video": False,
    "checkpoint.replay": True,
    "log.trackers": [],
}
# Below this epsilon, Adam takes a full-sized step on a gradient that is only rounding error.
MIN_EPSILON = 1e-5
# Rounding may move two runs apart by this share of the distance that the weights have moved.
TOLERANCE = 0.02
_NOT_REPEATABLE = "two unbroken runs differ, so something reads a clock or an unseeded generator. Draw from self.random"

Weights = dict[str, np.ndarray]


@dataclass
class _Trial:
    start: Weights
    end: Weights
    trained: list[str]
    compiler_failure: str | None
    summary: dict[str, Any]
    warnings: list[str]


class _Probe(Callback):
    def on_start(self, run: Run) -> None:
        self.run = run
        self.start = _weights(run)


def _weights(run: Run) -> Weights:
    return {name: tensor.cpu().double().numpy(force=True).copy() for name, tensor in run.algorithm.state_dict().items()}


def _train(request: Request) -> _Trial:
    probe = _Probe()
    with redirect_stdout(io.StringIO()) as output:
        try:
            summary = launch(request, Caller("python", observers=[probe])).summary
        except RunError as error:  # leave out its advice, since the folder is temporary
            raise RunError(str(error).partition("\nThe checkpoint at")[0].partition("\nTo start again")[0]) from None
    algorithm = probe.run.algorithm
    trained = [name for name, parameter in algorithm.named_parameters() if parameter.requires_grad]
    warnings = [line.removeprefix(WARNING) for line in output.getvalue().splitlines() if line.startswith(WARNING)]
    return _Trial(probe.start, _weights(probe.run), trained, algorithm.context.compiler.failure, summary, warnings)


def _in_new_process(request: Request, folder: Path, **changes: Any) -> _Trial:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    settings = request.settings.changed({"run_dir": str(folder), "compile": False} | changes)
    with ProcessPoolExecutor(1, context) as pool:
        try:
            return pool.submit(_train, replace(request, settings=settings)).result()
        except BrokenProcessPool:
            raise RunError("the trial's process crashed. Train with the same arguments to see where.") from None


def shrink(request: Request) -> Request:
    """Return the request reduced to a few updates on small batches."""
    algo = request.settings.algorithm().model_dump()
    changes: dict[str, Any] = {f"algo.{key}": min(algo[key], limit) for key, limit in _LIMITS.items() if algo.get(key)}
    changes |= {"algo.optimizer_eps": max(algo["optimizer_eps"], MIN_EPSILON), "env.num_envs": 2}
    explicit = request.explicit_keys
    settings = request.settings.changed({key: value for key, value in changes.items() if key not in explicit})
    algo = settings.algo
    rollout = algo["horizon"] * (1 if settings.algorithm().is_offline else settings.env.num_envs or 1)
    learning_steps = int(max(ROLLOUTS * rollout, UPDATES / algo.get("updates_per_step", math.inf)))
    total_steps = settings.total_steps if "total_steps" in explicit else algo.get("warmup_steps", 0) + learning_steps
    return replace(
        request, settings=settings.changed(_TRIAL_SETTINGS | {"total_steps": total_steps, "log.every": rollout})
    )


def check_algorithm(request: Request) -> list[Finding]:
    """Compare an eager run with a resumed one and a compiled one. `request` should come from `shrink`."""
    settings = request.settings
    halfway = (min(settings.algo.get("warmup_steps", 0), settings.total_steps) + settings.total_steps) // 2
    with tempfile.TemporaryDirectory() as folder:
        eager = _in_new_process(request, Path(folder, "eager"))
        _in_new_process(request, Path(folder, "resumed"), stop_at_step=max(1, halfway))
        resumed = _in_new_process(request, Path(folder, "resumed"))
        findings = [*_check_learning(eager), _check_resume(eager, resumed)]
        if findings[-1].verdict == "failed" and not resumed.summary["inexact_resumes"]:
            again = _in_new_process(request, Path(folder, "again"))
            if names := _unequal(eager, again):
                findings[-1] = Finding("resumed", "failed", f"{_NOT_REPEATABLE}. These differ: {_listed(names)}")
        reason = "compile is false" if settings.compile is False else missing_compiler(choose_device(settings.device))
        if reason:
            return [*findings, Finding("compiled", "warning", f"not tried: {reason}")]
        return [*findings, _check_compiled(eager, _in_new_process(request, Path(folder, "compiled"), compile=True))]


def _check_learning(eager: _Trial) -> list[Finding]:
    findings = [Finding("eager", "ok", f"{eager.summary['steps']:,} steps, with finite losses and weights")]
    findings += [Finding("eager", "warning", text) for text in eager.warnings]
    unmoved = [name for name in eager.trained if np.array_equal(eager.start[name], eager.end[name])]
    if unexplained := [name for name in unmoved if not any(name.partition(".")[0] in text for text in eager.warnings)]:
        findings.append(Finding("eager", "warning", f"no update changed {_listed(unexplained)}"))
    return findings


def _unequal(first: _Trial, second: _Trial) -> list[str]:
    return [name for name, values in first.end.items() if not np.array_equal(values, second.end[name], equal_nan=True)]


def _check_resume(eager: _Trial, resumed: _Trial) -> Finding:
    reasons = [resume["reason"] for resume in resumed.summary["inexact_resumes"]]
    if not (names := _unequal(eager, resumed)):
        if reasons:
            return Finding("resumed", "warning", f"the weights are equal so far, but {reasons[0]}")
        return Finding("resumed", "ok", "a stopped and resumed run has the same weights, bit for bit")
    cause = reasons[0] if reasons else "some of its state is not saved. Store it on self, not in a global"
    return Finding("resumed", "failed", f"{cause}. These differ: {_listed(names)}")


def _check_compiled(eager: _Trial, compiled: _Trial) -> Finding:
    if compiled.compiler_failure:
        return Finding("compiled", "failed", compiled.compiler_failure.replace("; see train.log", "").rstrip("."))
    if names := [name for name, end in eager.end.items() if _is_far(eager.start[name], end, compiled.end[name])]:
        cause = "a loss or act reads something that changes and is not a tensor, or draws noise of its own"
        return Finding("compiled", "failed", f"{cause}. These differ by more than rounding: {_listed(names)}")
    return Finding("compiled", "ok", "the weights equal the eager run's, to within rounding")


def _is_far(start: np.ndarray, end: np.ndarray, other_end: np.ndarray) -> bool:
    """Return whether two runs from the same start have ended further apart than rounding explains."""
    start, end, other_end = (np.nan_to_num(array, posinf=0, neginf=0) for array in (start, end, other_end))
    rounding = 1e-5 * (np.linalg.norm(end) + 1)
    return bool(np.linalg.norm(other_end - end) > TOLERANCE * np.linalg.norm(end - start) + rounding)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
