"""A run's folder and its logs."""

import shutil
import time
from contextlib import closing
from pathlib import Path

import pytest
from harness import (
    QUICK,
    SMALL,
    STORED,
    rows,
    train,
    train_and_kill,
)
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

import rltrain
from rltrain.runs.folder import RunFolder, create_unique_folder
from rltrain.runs.metrics import MetricsLog


def test_each_step_is_logged_once_after_a_kill():
    line = (
        "algo=a2c env=toy_envs:Counter env.num_envs=1 algo.horizon=10 log.every=10 checkpoint.every=100 total_steps=200"
    )
    train_and_kill(f"{line} run_dir=r", 150)
    assert RunFolder("r").status() == "stopped"
    train(f"{line} run_dir=r")
    events = [event for path in Path("r").glob("events.*") for event in LegacyEventFileLoader(str(path)).Load()]
    steps = [event.step for event in events for value in event.summary.value if value.tag == "loss/critic"]
    assert steps == [row["step"] for row in rows("r")] == list(range(10, 201, 10))
    assert any(value.metadata.plugin_data.plugin_name == "hparams" for event in events for value in event.summary.value)


def shown(board, tag):
    return [(event.step, event.tensor_proto.float_val[0]) for event in board.Reload().Tensors(tag)]


def test_an_open_tensorboard_shows_each_step_once_however_often_a_run_resumes(monkeypatch):
    def launch(saved, steps, value):
        with closing(MetricsLog(RunFolder("r"), saved, {"seed": 0})) as metrics:
            for step in steps:
                metrics.write({"step": step, "loss": value})

    Path("r").mkdir()
    board = EventAccumulator("r")
    launch(0, [1, 2, 3, 4], 1.0)
    assert shown(board, "loss") == [(1, 1), (2, 1), (3, 1), (4, 1)]
    launch(2, [3], 2.0)
    assert shown(board, "loss") == [(1, 1), (2, 1), (3, 2)]
    monkeypatch.setattr(time, "time", lambda: 1.5e9)  # on a node whose clock is behind
    launch(3, [4, 5], 3.0)
    launch(4, [4, 5, 6], 4.0)
    expected = [(1, 1), (2, 1), (3, 2), (4, 4), (5, 4), (6, 4)]
    assert shown(board, "loss") == shown(EventAccumulator("r"), "loss") == expected


def test_tensorboard_shows_each_step_once_after_an_event_file_with_no_start_marker():
    shutil.copytree(STORED / "format_1" / "ppo", "r")
    with open("r/events.out.tfevents.1.000.rltrain", "wb") as file:
        events = RecordWriter(file)
        events.write(Event(file_version="brain.Event:2").SerializeToString())
        events.write(Event(step=64, summary={"value": [{"tag": "eval/return", "simple_value": 1}]}).SerializeToString())
    board = EventAccumulator("r")
    assert shown(board, "eval/return")[0] == (64, 1)
    MetricsLog(RunFolder("r"), 32, {}).close()
    assert [step for step, _ in shown(board, "eval/return")] == [r["step"] for r in rows("r") if "eval/return" in r]


TINY = f"{SMALL['ppo']} env=CartPole env.backend=sync"


def test_two_launches_get_two_folders_and_a_live_run_one_writer(cli):
    assert len({create_unique_folder("ppo") for _ in range(3)}) == 3
    answers = []
    train(f"{TINY} total_steps=16 run_dir=r", callback=lambda row: answers.append(cli("resume r")))
    assert answers[0].code == 2 and "another process is training" in answers[0].err


@pytest.mark.parametrize("name", ["my runs/a=b,c é", "2026_01_05", "it's [x]", "1e3"])
def test_a_printed_path_works_when_pasted_and_a_folder_can_move(name, cli, capsys):
    rltrain.train(*f"{QUICK} {TINY} total_steps=32 stop_at_step=16".split(), f"run_dir={name}")
    command = capsys.readouterr().out.split("Continue with: rltrain ")[1]
    assert cli(cli(command).out.split("Next: rltrain ")[1]).code == 0
    Path(name).rename("moved")
    assert "Continuing from step 32." in cli("resume moved total_steps=48").out


def test_resuming_keeps_a_users_event_files_and_takes_any_spelling_of_the_env(cli):
    train(f"{SMALL['a2c']} total_steps=16 run_dir=r")
    Path("r/events.out.tfevents.1.mine").touch()
    assert cli("resume r total_steps=32 env=CartPole-v1").code == 0 and Path("r/events.out.tfevents.1.mine").exists()
    assert "env.id is CartPole-v1" in cli("resume r env=Acrobot").err
