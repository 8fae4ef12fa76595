"""Copies that share a world give the right return, or a refusal that names the cause."""

from pathlib import Path

import gymnasium as gym
import pytest
import unusual_envs
from harness import SMALL, Parts, rows, slow, train

import rltrain
from rltrain.envs.backends.sync import interfere_in_process
from rltrain.envs.building.description import probe_spaces
from rltrain.envs.factory import EnvFactory
from rltrain.errors import InputError

TINY = f"{SMALL['a2c']} total_steps=32 run_dir=r"
IN_MODULE = "env=unusual_envs:Tank env.kwargs.store=module"


def returns():
    return {row[tag] for row in rows("r") for tag in ("episode/return", "eval/return") if tag in row}


@pytest.mark.parametrize(
    ("name", "kwargs", "interfere"),
    [
        ("Tank", {}, False),
        ("Tank", {"noise": True}, False),
        *(("Cycles", {"levels": levels}, False) for levels in (2, 3, 4, 6)),
        ("Tank", {"store": "module"}, True),
        ("Tank", {"store": "module", "noise": True}, True),
        ("only_tank", {}, True),
    ],
)
def test_the_trial_tells_a_shared_world_from_one_that_is_not_repeatable(name, kwargs, interfere):
    factory = EnvFactory(f"unusual_envs:{name}", kwargs)
    assert interfere_in_process(factory, probe_spaces(factory)) == interfere


@pytest.mark.parametrize(
    "line",
    [
        IN_MODULE,
        slow(f"{IN_MODULE} env.backend=async"),
        slow(f"{IN_MODULE} env.num_envs=1 algo.horizon=3 eval.every=3"),  # only evaluation's copy could disturb it
        slow("env=unusual_envs:only_tank"),
    ],
)
def test_each_copy_gets_a_world_of_its_own(line):
    train(f"{TINY} {line}")
    assert returns() == {20}


@pytest.mark.slow
def test_a_shared_world_resumes_exactly_and_is_evaluated_later(cli):
    whole = train(f"{TINY} {IN_MODULE} run_dir=whole")
    train(f"{TINY} {IN_MODULE} stop_at_step=16")
    parted = train(f"{TINY} {IN_MODULE}")
    assert (parted["weights_sha256"], parted["inexact_resumes"]) == (whole["weights_sha256"], [])
    assert cli("eval r out=scores.csv").code == 0 and Path("scores.csv").read_text().count(",20.0,4") == 2
    assert "share one world" in cli("eval r env.backend=sync").err


@pytest.mark.slow
def test_a_function_from_python_gets_workers_too():
    overrides = f"{TINY} threads=1 compile=false eval.episodes=2".split()
    rltrain.train(*overrides, env=lambda: gym.Wrapper(unusual_envs.Tank("module")))
    assert returns() == {20}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{IN_MODULE} env.backend=sync", "share one world.*env.backend=auto"),
        ("env=unusual_envs:only_tank env.replay_actions=false", "they are one object"),
        ("env=unusual_envs:only_batch", "gave evaluation the simulator that is training"),
        slow("env=unusual_envs:Tank env.kwargs.store=file", "even in separate processes"),
    ],
)
def test_copies_that_cannot_be_kept_apart_are_refused(line, message):
    with pytest.raises(InputError, match=message):
        train(f"{TINY} {line}")


def test_one_copy_needs_no_trial():
    train(f"{TINY} env=unusual_envs:Tank env.kwargs.store=file env.num_envs=1 eval.episodes=0")
    assert returns() == {20}


@pytest.mark.parametrize("backend", ["auto", "sync", slow("async")])
def test_real_hardware_takes_no_trial_step(backend):
    Parts(f"{SMALL['a2c']} env=unusual_envs:Robot env.replay_actions=false env.backend={backend}").envs.close()
    assert not Path("moved").exists()


@pytest.mark.slow
def test_check_names_a_shared_world(cli):
    lines = [" ".join(line.split()) for line in cli(f"check {IN_MODULE}").out.splitlines()]
    assert any(line.startswith("copies warning they share one world") for line in lines)
    assert any(line.startswith("resume ok") for line in lines)
