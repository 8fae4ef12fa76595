"""Scores runs by something other than their own score: a logged tag, or a stored evaluation."""

from dataclasses import replace
from typing import Any

from rltrain.analysis.runs import StoredRun
from rltrain.config.keys import flatten
from rltrain.errors import InputError, suggest
from rltrain.runs.evaluations import evaluation_names, read_evaluation
from rltrain.runs.folder import RunFolder
from rltrain.runs.metrics import read_rows, rows_with


def scored_by_tag(runs: list[StoredRun], metric: str) -> list[StoredRun]:
    """Return copies scored by the last logged value of `metric`, or of `eval/<metric>` if no run has logged that."""
    files = [RunFolder(run.path).metrics_file for run in runs]
    tag = next((tag for tag in (metric, f"eval/{metric}") if any(rows_with(file, tag) for file in files)), None)
    if tag is None:
        known = {tag for file in files for row in read_rows(file) for tag in row} - {"step"}
        hint = suggest(metric, known, advice=f"They have: {', '.join(sorted(known))}.")
        raise InputError(f"none of these runs has logged {metric}. {hint}")
    copies = [replace(run, settings=dict(run.settings), tag=tag) for run in runs]
    _mark_unscored([run for run in copies if run.status == "finished"])
    return copies


def scored_by_evaluation(runs: list[StoredRun], name: str, metric: str | None) -> list[StoredRun]:
    """Return copies scored by the evaluation `name`: by its mean of `metric`, or else of each run's eval.metric."""
    copies = []
    for run in runs:
        measure = (metric or run.settings.get("eval.metric") or "return").removeprefix("eval/")
        evaluation = read_evaluation(RunFolder(run.path), name)
        copies.append(replace(run, tag=f"eval/{measure}", evaluation_name=name, evaluation=evaluation))
    evaluations = [run.evaluation for run in copies if run.evaluation]
    if not evaluations:
        names = {each for run in runs for each in evaluation_names(RunFolder(run.path))}
        hint = suggest(name, names, advice="Store one with rltrain eval RUN... name=NAME.")
        raise InputError(f"none of these runs has an evaluation named {name}. {hint}")
    if all(run.score is None for run in copies):
        measure = str(copies[0].measure)
        known = {each for evaluation in evaluations for each in evaluation.episodes}
        hint = suggest(measure, known, advice=f"It has: {', '.join(sorted(known))}.")
        raise InputError(f"the evaluation {name} has no values of {measure}. {hint}")

    _mark_unscored([run for run in copies if run.status == "finished" and run.evaluation])
    for run in copies:
        if not run.evaluation and not run.note:
            run.note = f"it has no evaluation named {name}"
        run.settings = run.settings and _settings_of_learning(run) | _conditions(run, copies)
    return copies


def _mark_unscored(runs: list[StoredRun]) -> None:
    """A finished run without a score has failed, unless no run of its algorithm on its env has that score."""

    def kind(run: StoredRun) -> tuple[Any, Any]:
        return run.settings.get("env.name"), run.settings.get("algo.name")

    scored_kinds = {kind(run) for run in runs if run.score is not None}
    for run in runs:
        run.note = f"it has no {run.metric}" if run.score is None else ""
        run.has_failed = run.score is None and kind(run) in scored_kinds


def _settings_of_learning(run: StoredRun) -> dict[str, Any]:
    """Drop the settings of the evaluations during training, except those that say what a good score is."""
    kept = ("eval.metric", "eval.goal")
    return {key: value for key, value in run.settings.items() if key in kept or not key.startswith("eval.")}


def _conditions(run: StoredRun, runs: list[StoredRun]) -> dict[str, Any]:
    """Return what picked the evaluation's episodes, as settings, so that runs which differ in it are never pooled.

    A run without the evaluation takes them from the most similar run that has it. So a failed seed stays in its group.
    """

    def likeness(other: StoredRun) -> int:
        return sum(other.settings.get(key) == value for key, value in shared.items())

    shared = {key: value for key, value in _settings_of_learning(run).items() if key != "seed"}
    source = run if run.evaluation else max((other for other in runs if other.evaluation), key=likeness)
    assert source.evaluation
    conditions = flatten(source.evaluation.conditions)
    # A result belongs to the env that was played, which need not be the one that the run trained on.
    played = {"env.name": conditions.pop("env.name")} if "env.name" in conditions else {}
    return played | {f"episodes.{key}": value for key, value in conditions.items()}
