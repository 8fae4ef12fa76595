"""A run's folder and its logs."""

from pathlib import Path

import pytest
from harness import (
    QUICK,
    SMALL,
    rows,
    train,
    train_and_kill,
)
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import rltrain
from rltrain.runs.folder import RunFolder, create_unique_folder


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
