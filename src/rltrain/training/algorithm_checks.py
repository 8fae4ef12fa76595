"""Tries an algorithm for the faults that spoil compiling or a resume without an error.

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

from rltrain.callbacks.base import Callback, Run
from rltrain.compile.compiler import missing_compiler
from rltrain.config.request import Request
from rltrain.envs.checks import Finding
from rltrain.errors import RunError
from rltrain.runtime.devices import choose_device
from rltrain.system.terminal import WARNING
from rltrain.training.launch import launch

ROLLOUTS = 6
UPDATES = 12  # of an algorithm that learns from replay
# The most that each of these is, unless it was typed.
_SMALL = {"horizon": 16, "batch_size": 16, "epochs": 2, "warmup_steps": 64, "random_steps": 64, "buffer_size": 2000}
_QUIET: dict[str, Any] = {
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
# Below this epsilon, Adam makes a whole step of a gradient that is only rounding.
MIN_EPSILON = 1e-5
# How far rounding may take two runs apart, as a share of how far the weights have moved.
TOLERANCE = 0.02

Weights = dict[str, np.ndarray]


@dataclass
class _Result:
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

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """It only looks."""


def _weights(run: Run) -> Weights:
    return {name: tensor.cpu().double().numpy(force=True).copy() for name, tensor in run.algorithm.state_dict().items()}


def _train(request: Request) -> _Result:
    probe = _Probe()
    with redirect_stdout(io.StringIO()) as output:
        try:
            summary = launch(request, given=[probe]).summary
        except RunError as error:  # without its advice on a folder that is about to go
            raise RunError(str(error).partition("\nThe checkpoint at")[0].partition("\nTo start again")[0]) from None
    algorithm = probe.run.algorithm
    trained = [name for name, parameter in algorithm.named_parameters() if parameter.requires_grad]
    warnings = [line.removeprefix(WARNING) for line in output.getvalue().splitlines() if line.startswith(WARNING)]
    return _Result(probe.start, _weights(probe.run), trained, algorithm.context.compiler.failure, summary, warnings)


def _in_new_process(request: Request, folder: Path, **changes: Any) -> _Result:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    settings = request.settings.changed({"run_dir": str(folder), "compile": False} | changes)
    with ProcessPoolExecutor(1, context) as pool:
        try:
            return pool.submit(_train, replace(request, settings=settings)).result()
        except BrokenProcessPool:
            raise RunError("the trial's process crashed. Train with the same arguments to see where.") from None


def shrink(request: Request) -> Request:
    """To a few updates, on small batches."""
    algo = request.settings.algorithm().model_dump()
    changes: dict[str, Any] = {f"algo.{key}": min(algo[key], most) for key, most in _SMALL.items() if algo.get(key)}
    changes |= {"algo.optimizer_eps": max(algo["optimizer_eps"], MIN_EPSILON), "env.num_envs": 2}
    settings = request.settings.changed({key: each for key, each in changes.items() if key not in request.typed})
    algo = settings.algo
    rollout = algo["horizon"] * (1 if settings.algorithm().is_offline else settings.env.num_envs or 1)
    learning = max(ROLLOUTS * rollout, UPDATES / algo.get("updates_per_step", math.inf))
    total_steps = (
        settings.total_steps if "total_steps" in request.typed else algo.get("warmup_steps", 0) + int(learning)
    )
    return replace(request, settings=settings.changed(_QUIET | {"total_steps": total_steps, "log.every": rollout}))


def check_algorithm(request: Request) -> list[Finding]:
    """`request` has been shrunk."""
    settings = request.settings
    halfway = (min(settings.algo.get("warmup_steps", 0), settings.total_steps) + settings.total_steps) // 2
    with tempfile.TemporaryDirectory() as folder:
        eager = _in_new_process(request, Path(folder, "eager"))
        _in_new_process(request, Path(folder, "resumed"), stop_at_step=max(1, halfway))
        resumed = _in_new_process(request, Path(folder, "resumed"))
        findings = [*_learning(eager), _resume(eager, resumed)]
        if findings[-1].verdict == "failed" and not resumed.summary["inexact_resumes"]:
            again = _in_new_process(request, Path(folder, "again"))
            findings[-1] = _repeat(eager, again) or findings[-1]
        if reason := _why_not_compiled(request):
            return [*findings, Finding("compiled", "warning", f"not tried: {reason}")]
        return [*findings, _compiled(eager, _in_new_process(request, Path(folder, "compiled"), compile=True))]


def _why_not_compiled(request: Request) -> str | None:
    if request.settings.compile is False:
        return "compile is false"
    return missing_compiler(choose_device(request.settings.device))


def _learning(eager: _Result) -> list[Finding]:
    findings = [Finding("eager", "ok", f"{eager.summary['steps']:,} steps, with finite losses and weights")]
    findings += [Finding("eager", "warning", text) for text in eager.warnings]
    unmoved = [name for name in eager.trained if np.array_equal(eager.start[name], eager.end[name])]
    if unexplained := [name for name in unmoved if not any(name.partition(".")[0] in text for text in eager.warnings)]:
        findings.append(Finding("eager", "warning", f"no update changed {_listed(unexplained)}"))
    return findings


def _unequal(first: _Result, second: _Result) -> list[str]:
    return [name for name, values in first.end.items() if not np.array_equal(values, second.end[name], equal_nan=True)]


def _resume(eager: _Result, resumed: _Result) -> Finding:
    reasons = [each["reason"] for each in resumed.summary["inexact_resumes"]]
    if not (names := _unequal(eager, resumed)):
        if reasons:
            return Finding("resumed", "warning", f"the weights are equal so far, but {reasons[0]}")
        return Finding("resumed", "ok", "a stopped and resumed run has the same weights, bit for bit")
    cause = reasons[0] if reasons else "something that it keeps is not saved. Keep it in an attribute"
    return Finding("resumed", "failed", f"{cause}. These differ: {_listed(names)}")


def _repeat(eager: _Result, again: _Result) -> Finding | None:
    if not (names := _unequal(eager, again)):
        return None
    cause = "two unbroken runs differ, so something reads a clock or an unseeded generator. Draw from self.random"
    return Finding("resumed", "failed", f"{cause}. These differ: {_listed(names)}")


def _compiled(eager: _Result, compiled: _Result) -> Finding:
    if compiled.compiler_failure:
        return Finding("compiled", "failed", compiled.compiler_failure.replace("; see train.log", "").rstrip("."))
    if names := [name for name in eager.end if _has_parted(eager.start[name], eager.end[name], compiled.end[name])]:
        cause = "a loss or act reads something that changes and is no tensor, or draws noise of its own"
        return Finding("compiled", "failed", f"{cause}. These differ by more than rounding: {_listed(names)}")
    return Finding("compiled", "ok", "the weights equal the eager run's, to within rounding")


def _has_parted(start: np.ndarray, end: np.ndarray, other_end: np.ndarray) -> bool:
    start, end, other_end = (np.nan_to_num(each, posinf=0, neginf=0) for each in (start, end, other_end))
    rounding = 1e-5 * (np.linalg.norm(end) + 1)
    return bool(np.linalg.norm(other_end - end) > TOLERANCE * np.linalg.norm(end - start) + rounding)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
