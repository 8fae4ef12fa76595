"""rltrain.train as a script or a notebook calls it."""

import logging
import os
import random
import signal
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from harness import QUICK, SMALL, read_checkpoint, rows
from own_code import Aux, TiltedBatch, Tilts
from stateful_envs import Tilted

import rltrain
from rltrain.config.python_values import plain_config
from rltrain.envs.given import GivenEnv
from rltrain.runs.folder import RunFolder

PPO = f"{QUICK} {SMALL['ppo']} total_steps=48".split()


def test_every_way_to_give_an_env_trains_alike_and_continues(cli):
    named = rltrain.train(*PPO, "env=stateful_envs:Tilted", "env.kwargs.tilt=2")
    instance = Tilted(2)
    for number, env in enumerate([lambda: Tilted(tilt=2), instance]):
        assert rltrain.train(*PPO, f"run_dir=r{number}", "stop_at_step=16", env=env)["status"] == "stopped"
        summary = rltrain.train(f"run_dir=r{number}", env=env)
        assert summary["weights_sha256"] == named["weights_sha256"] and summary["inexact_resumes"] == []
        assert RunFolder(f"r{number}").read_config()["env"]["name"] == "Tilted"
    assert not hasattr(instance, "age") and not instance.is_closed
    for command in ("resume r0 total_steps=99", "eval r0"):
        assert "only Python can build it" in cli(command).err
    assert rltrain.load("r0").act([0.0]) in (0, 1) and cli("report r0").code == 0
    changed = rltrain.train("run_dir=r0", "total_steps=64", env=lambda: Tilted(tilt=3))
    assert "Tilted.tilt is not as it was saved" in changed["inexact_resumes"][0]["reason"]


def test_a_class_that_can_be_imported_leaves_a_run_for_the_command_line(cli):
    config = {"algo": {"kind": Aux}, "env.kwargs": {"tilt": 2}, "callbacks": {"tilts": {"_target_": Tilts}}}
    rltrain.train(*PPO, "run_dir=r", "stop_at_step=16", env=Tilted, config=config)
    assert "Continuing from step 16." in cli("resume r").out


@pytest.mark.parametrize(
    "make", [lambda: TiltedBatch(3, "cpu"), lambda: lambda num_envs: TiltedBatch(num_envs + 1, "cpu")]
)
def test_a_batched_simulator_is_given_built_or_by_a_function(make):
    summary = rltrain.train(*PPO, "log.every=1", env=make())
    assert rows(summary["run_dir"])[0]["step"] == 24 and summary["eval_return"] > 0


def test_an_env_that_cannot_be_copied_is_used_itself_and_left_open():
    env = Tilted(2)
    with open(__file__) as env.port:
        with pytest.raises(ValueError, match=r"cannot be copied.*env.num_envs=1 eval.episodes=0"):
            rltrain.train(*PPO, env=env)
        rltrain.train(*PPO, "env.num_envs=1", "eval.episodes=0", env=env)
    assert env.age == 48 % 5 and not env.is_closed and "close" not in vars(env)


def test_a_copy_keeps_what_was_changed_after_construction():
    env = gym.make("Hopper-v5")
    env.unwrapped.model.body_mass[1] = 99
    copy = GivenEnv(env)().unwrapped
    assert copy.model.body_mass[1] == 99 and copy.data is not env.unwrapped.data


def test_a_config_is_laid_between_the_preset_and_the_overrides():
    config = {
        "algo": "dqn",
        "algo.lr": np.float32(0.5),
        "network": {"hidden": (4, 4)},
        "run_dir": Path("a b"),
        "seed": 5,
    }
    config |= {"env": "CartPole", "eval": {"episodes": 1}, "total_steps": 1e1}
    rltrain.train("seed=6", config=config)
    stored = RunFolder("a b").read_config()
    assert (stored["preset"], stored["algo"]["lr"], stored["network"]["hidden"]) == ("dqn/CartPole", 0.5, [4, 4])
    assert stored["seed"] == 6
    with pytest.raises(ValueError, match=r"algo.lr is 0.5 in this run"):
        rltrain.train(config=config | {"algo.lr": 0.1, "seed": 6})
    assert plain_config({"env.kwargs": {"a.b": {1: "${c}"}}}) == {"env": {"kwargs": {"a.b": {1: "${c}"}}}}


SAME = Tilted()


@pytest.mark.parametrize(
    ("overrides", "keywords", "message"),
    [
        ([Tilted], {}, "an override is text"),
        (["env=CartPole"], {"env": Tilted}, "given twice"),
        ([], {"env": Tilted, "config": {"env": "Pendulum"}}, "given twice"),
        ([], {"callback": 5}, "a Callback or a function"),
        ([], {"env": 3}, "takes an env, its class or a function"),
        ([], {"env": lambda: SAME}, "the same env twice"),
        (["env.kwargs.tilt=1"], {"env": SAME}, "takes no kwargs"),
        ([], {"config": {"algo": {"lrr": 1}}}, "Did you mean lr?"),
        ([], {"config": {"algo.lr": 1, "algo": {"lr": 2}}}, "algo.lr twice"),
        ([], {"config": {"env": {"kwargs": {"task": SAME}}}}, "env.kwargs.task is <stateful_envs.Tilted"),
        ([], {"config": {"algo": {"kind": type("Local", (Aux,), {})}}}, "at the top level"),
    ],
)
def test_mistakes_are_named(overrides, keywords, message):
    with pytest.raises(ValueError, match=message):
        rltrain.train(*PPO, *overrides, **keywords)


def global_state():
    logger = logging.getLogger("rltrain")
    return {
        "generators": (random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()),
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
        "logging": (logger.level, logger.propagate, [*logger.handlers], [*logging.root.handlers]),
        "process": (dict(os.environ), [*sys.path], os.getcwd(), sys.stdout, sorted(os.listdir("/dev/fd"))),
    }


def test_it_can_be_called_again_and_again_and_leaves_no_trace():
    first = rltrain.train(*PPO, env=lambda: Tilted(1))
    torch.set_num_threads(2)
    torch.set_default_dtype(torch.float64)
    try:
        before = global_state()
        again = rltrain.train(*PPO, env=lambda: Tilted(1), config={"env.name": "Steep"})
        with pytest.raises(RuntimeError):
            rltrain.train(*PPO, "env=toy_envs:Faulty", "env.kwargs={fault:raise,at:3}")
        assert global_state() == before
    finally:
        torch.set_default_dtype(torch.float32)
    assert again["weights_sha256"] == first["weights_sha256"] and "ppo_Steep" in again["run_dir"]


def test_a_function_gets_whole_rows_and_is_no_part_of_the_run(cli):
    class Doubles(rltrain.Callback):
        def on_log(self, run, row):
            run.log("mine/double", 2 * row["step"])

    line = [*PPO, "env=CartPole", "preset=plain", "log.every=16"]
    seen = []
    rltrain.train(*line, "run_dir=both", callback=seen.append, callbacks=[Doubles()])
    assert seen == rows("both") and seen[0]["mine/double"] == 32

    stopped = rltrain.train(*line, "run_dir=r", callback=lambda row: np.bool_(row["step"] < 32))
    assert (stopped["status"], stopped["steps"], stopped["python_callbacks"]) == ("stopped", 32, [])
    checkpoint = read_checkpoint("r/checkpoints/step_0000000032.safetensors")
    assert checkpoint["attributes"] is None and checkpoint["config"]["env"]["backend"] == "native"
    assert "Continuing from step 32." in cli("resume r").out
    assert RunFolder("r").read_summary()["weights_sha256"] == rltrain.train(*line)["weights_sha256"]
