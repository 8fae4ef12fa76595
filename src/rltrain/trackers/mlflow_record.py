"""Records a run in MLflow. The MLFLOW_* variables choose the store and the experiment."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from rltrain.runs.locks import hold_lock
from rltrain.runs.metrics import Row
from rltrain.trackers.record import DEFAULT_PROJECT, TrackerState

MAX_TEXT = 500
_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "died": "KILLED", "failed": "FAILED"}


class Record:
    def __init__(self, folder: Path, sweep: Path | None, config: dict[str, Any], state: TrackerState) -> None:
        # A sweep's jobs take turns, so that the store, the experiment and the parent run are each created once.
        with hold_lock(sweep / "trackers" / "mlflow.lock", "MLflow is busy.", patience=120) if sweep else nullcontext():
            self.client = MlflowClient()
            run = self._find(state) or self._create(folder.name, state, self._parent(sweep))
        self.id = run.info.run_id
        self.client.update_run(self.id, status="RUNNING")
        # An MLflow parameter cannot change, so a value that a resume has changed is logged as a tag.
        known = run.data.params
        values = dict(_leaves(config))
        params = [Param(key, text) for key, text in values.items() if key not in known]
        tags = [RunTag(f"resumed.{key}", text) for key, text in values.items() if known.get(key, text) != text]
        self.client.log_batch(self.id, params=params, tags=tags)
        self.location = f"run {self.id} in {re.sub(r'//[^/]*@', '//', self.client.tracking_uri)}"  # hides a password

    def _find(self, state: TrackerState) -> Run | None:
        try:
            run = self.client.get_run(state["id"]) if "id" in state else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def _create(self, name: str, state: TrackerState, tags: dict[str, str]) -> Run:
        run = self.client.create_run(self._experiment(), run_name=name, tags=tags)
        state.clear()
        state["id"] = run.info.run_id
        state.save()
        return run

    def _experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_PROJECT
        if experiment_id := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return experiment_id
        experiment = self.client.get_experiment_by_name(name)
        return experiment.experiment_id if experiment else self.client.create_experiment(name)

    def _parent(self, sweep: Path | None) -> dict[str, str]:
        if sweep is None:
            return {}
        state = TrackerState(sweep / "trackers" / "mlflow.json")
        if self._find(state) is None:
            self.client.set_terminated(self._create(sweep.name, state, {}).info.run_id)
        return {"mlflow.parentRunId": state["id"]}

    def add_rows(self, rows: list[Row]) -> None:
        now = round(1000 * time.time())
        points = [(tag, value, row["step"]) for row in rows for tag, value in row.items() if tag != "step"]
        self.client.log_batch(self.id, [Metric(_valid_name(tag), value, now, step) for tag, value, step in points])

    def add_video(self, path: Path, step: int) -> None:
        self.client.log_artifact(self.id, str(path), "videos")

    def close(self, summary: dict[str, Any]) -> None:
        results = {f"summary/{key}": summary.get(key) for key in ("score", "steps", "seconds", "steps_per_second")}
        results = {tag: value for tag, value in results.items() if value is not None}
        self.add_rows([{"step": summary.get("steps", 0)} | results])
        self.client.log_dict(self.id, summary, "summary.json")
        self.client.set_terminated(self.id, _STATUS[summary["status"]])


def _leaves(values: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield _valid_name(f"{prefix}{key}"), (value if isinstance(value, str) else json.dumps(value))[:MAX_TEXT]


def _valid_name(name: str) -> str:
    """Replace the characters that MLflow refuses, and those that would make the name an unsafe path."""
    return re.sub(r"[^\w .\-/]|^[./]|/$|(?<=/)[/.]", "_", name)[:250]
