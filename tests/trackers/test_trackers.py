"""With the real libraries: W&B offline, and MLflow on a local store."""

import json
import os
import struct
import sys
from pathlib import Path

import pytest
from harness import QUICK, SMALL, rows, summary, train

from rltrain.runs.folder import RunFolder
from rltrain.trackers.follower import Follower

PPO = f"{SMALL['ppo']} env=toy_envs:Painter log.every=16"


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    variables |= dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), str(tmp_path / "home"))
    for name, value in (variables | {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}).items():
        monkeypatch.setenv(name, value)


def wandb_records(path):
    """An offline run's file is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = path.read_bytes()
    position, pending = 7, b""
    while position + 7 <= len(data):
        if (room := -position % 32768) < 7:
            position += room
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pending += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_a_resumed_job_of_a_sweep_is_one_record_in_a_group_with_every_row_once(cli, in_process):
    from mlflow import MlflowClient

    line = f"-m {QUICK} {PPO} log.trackers=[wandb,mlflow] eval.video=true run_dir=sweep seed=3 total_steps=32"
    assert cli(line).code == 0
    (folder,) = Path("sweep").glob("*/config.yaml")
    folder = folder.parent
    result = cli(f"resume {folder} total_steps=64")
    assert result.code == 0 and "warning" not in result.out, result.out
    expected = [(row["step"], row["loss/critic"]) for row in rows(folder)]
    assert [step for step, _ in expected] == [16, 32, 48, 64]
    score = summary(folder)["score"]

    records = [each for path in sorted(folder.glob("trackers/wandb/offline-*/*.wandb")) for each in wandb_records(path)]
    assert len({(each.run.run_id, each.run.run_group) for each in records if each.HasField("run")}) == 1
    assert next(each.run.run_group for each in records if each.HasField("run")) == "sweep"
    history = [values(each.history.item) for each in records if each.HasField("history")]
    assert [(row["step"], row["loss/critic"]) for row in history if "loss/critic" in row] == expected
    assert [row["step"] for row in history if "eval/video.path" in row] == [32, 64]
    config = {key: value for each in records for key, value in values(each.config.update).items()}
    assert (config["seed"], config["algo"]["epochs"], config["total_steps"]) == (3, 2, 64)
    final = {key: value for each in records for key, value in values(each.summary.update).items()}
    assert (final["status"], final["score"]) == ("finished", score)

    client = MlflowClient()
    run, parent = client.search_runs([client.get_experiment_by_name("rltrain").experiment_id])
    run_id = run.info.run_id
    assert (parent.info.run_name, run.data.tags["mlflow.parentRunId"]) == ("sweep", parent.info.run_id)
    assert sorted((each.step, each.value) for each in client.get_metric_history(run_id, "loss/critic")) == expected
    assert (run.data.params["algo.epochs"], run.data.tags["resumed.total_steps"]) == ("2", "64")
    assert (run.info.status, run.data.metrics["summary/score"]) == ("FINISHED", score)
    assert len(client.list_artifacts(run_id, "videos")) == 2


def test_a_tracker_that_fails_stops_nothing(cli, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nowhere:///store")
    result = cli(f"{QUICK} {PPO} total_steps=32 log.trackers=mlflow run_dir=r")
    assert result.code == 0 and "mlflow lacks part of this run" in result.out
    assert summary("r")["weights_sha256"] == train(f"{PPO} total_steps=32")["weights_sha256"]


def test_a_missing_extra_is_named_before_anything_is_written(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install '.[wandb]'" in cli(f"{QUICK} log.trackers=[wandb]").err and os.listdir() == []
    assert "should be 'wandb' or 'mlflow'" in cli("log.trackers=[comet]").err


class Kept:
    def __init__(self):
        self.rows = []
        self.add_rows = self.rows.extend


def test_rows_that_are_cut_short_dropped_or_added_to_are_each_sent_once():
    folder = RunFolder(".")
    record = Kept()
    one, two, three = (json.dumps({"step": step, "a": step}) + "\n" for step in (1, 2, 3))
    follower = Follower("mlflow", folder, False)
    for text in (one + two[:5], one + two, one):
        folder.metrics_file.write_text(text)
        follower.send_updates(record)
    follower = Follower("mlflow", folder, False)
    for text in (one + two + three, one + two + three.replace("}", ', "b": 0}')):
        folder.metrics_file.write_text(text)
        follower.send_updates(record)
    assert record.rows == [*({"step": step, "a": step} for step in (1, 2, 3)), {"step": 3, "b": 0}]
