"""Budgets, limits and starting from another run."""

from pathlib import Path

import pytest
import torch
from harness import QUICK, SMALL, read_checkpoint, rows, summary, train

import rltrain
from rltrain.errors import InputError


def test_the_budget_and_its_schedules(cli):
    line = (
        "algo=a2c env=toy_envs:Counter env.num_envs=1 algo.horizon=10 algo.lr=1e-3 algo.lr_schedule=linear log.every=10"
    )
    assert train(f"{line} total_steps=1000 run_dir=r", callback=lambda row: row["step"] < 500)["status"] == "stopped"
    assert summary("r")["steps"] == 500 and cli("resume r").code == 0
    assert rows("r")[50]["train/lr"] == pytest.approx(5e-4) and summary("r")["steps"] == 1000
    finished = summary("r")
    assert "nothing to do" in cli("resume r").out and summary("r") == finished

    assert "lr is 0.0005 instead of 0." in cli("resume r total_steps=2e3").out
    assert [row["step"] for row in rows("r")] == list(range(10, 2001, 10))
    stored = Path("r/config.yaml").read_text()
    for command in ("resume r network.hidden=[32]", f"{line} network.hidden=[32] run_dir=r"):
        refused = cli(command)
        assert refused.code == 2 and "network.hidden is [64, 64]" in refused.err
    assert Path("r/config.yaml").read_text() == stored


TINY = f"{SMALL['ppo']} env=CartPole env.backend=sync"


def test_a_stopped_run_can_be_told_to_end_where_it_stands(cli):
    train(f"{TINY} total_steps=640 log.every=16 stop_at_step=32 run_dir=r")
    cli("resume r total_steps=32")
    assert summary("r")["status"] == "finished" and [row["step"] for row in rows("r")] == [16, 32]


def test_time_and_return_limits(cli):
    assert cli(f"{QUICK} {TINY} total_steps=1e9 max_minutes=0.01 run_dir=timed").code == 75
    assert "max_minutes: null" in Path("timed/config.yaml").read_text()
    line = f"{SMALL['a2c']} env=toy_envs:Counter eval.every=32 total_steps=64 run_dir=solved"
    assert train(f"{line} stop_at_return=3")["steps"] == train(line)["steps"] == 32
    assert train(f"{line} stop_at_return=4")["steps"] == 64


def test_init_from_takes_weights_and_normalisers():
    source = train(f"{SMALL['ppo']} env=Pendulum total_steps=32 run_dir=source")
    train(f"{SMALL['a2c']} env=Pendulum seed=5 init_from=source total_steps=16 algo.lr=1e-12 run_dir=r")
    old, new = (read_checkpoint(next(Path(name, "checkpoints").glob("step_*")))["weights"] for name in ("source", "r"))
    assert new["normalize_observation.moments.vector.count"] == source["steps"] + 16
    torch.testing.assert_close(old["network.head.mean.weight"], new["network.head.mean.weight"])
    with pytest.raises(InputError, match=r"does not fit.*\[1, 8\] there and \[1, 64\] here"):
        train("env=Pendulum init_from=source network.hidden=[64]")
    for change in ("network.activation=relu", "network.layer_norm=true", "algo.squash=true"):
        with pytest.raises(InputError, match=f"does not fit: {change.partition('=')[0]} is"):
            train(f"{SMALL['ppo']} env=Pendulum init_from=source {change}")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("env=HalfCheetah preset=mujoco", "env=HalfCheetah"),  # which would take silu, and squash
        ("env=HalfCheetah", "env=HalfCheetah preset=mujoco"),
        ("env=Pendulum preset=plain", "env=Pendulum preset=none"),  # which would add a normaliser
        ("env=Pendulum preset=none", "env=Pendulum preset=plain"),
    ],
)
def test_init_from_keeps_the_network_of_its_source_over_a_presets(first, second):
    short = "algo.horizon=4 env.num_envs=2 total_steps=8 eval.episodes=0"
    train(f"{first} {short} network.hidden=[5] run_dir=source")
    train(f"{second} {short} algo.lr=1e-12 init_from=source run_dir=r")
    old, new = (rltrain.load(name)._algorithm for name in ("source", "r"))
    assert new.context.networks.settings == old.context.networks.settings
    assert new.settings.squash == old.settings.squash
    assert new.normalize_observation.state_dict().keys() == old.normalize_observation.state_dict().keys()
    torch.testing.assert_close(new.network.head.mean.weight, old.network.head.mean.weight)
