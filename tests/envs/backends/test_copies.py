"""Copies of an env, in this process and in workers."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from harness import SMALL, Parts, make, rows, slow, train

from rltrain.envs.factory import EnvFactory
from rltrain.errors import RunError


@pytest.mark.parametrize("backend", ["sync", "async"])
@pytest.mark.parametrize("in_place", [False, True])
def test_no_transition_is_made_up_at_a_reset(backend, in_place):
    parts = Parts(f"env=toy_envs:Counter env.kwargs.in_place={in_place} env.backend={backend} env.num_envs=1")
    rollout = parts.collect(6)
    pairs = list(
        zip(
            rollout.observation["observation"].flatten().tolist(),
            rollout.next_observation["observation"].flatten().tolist(),
        )
    )
    assert pairs == [(0, 1), (1, 2), (2, 3)] * 2
    assert [episode.length for episode in parts.collector.episodes] == [3, 3]
    parts.envs.close()


@pytest.mark.slow
def test_an_unpackaged_env_and_its_argument_reach_everything(cli):
    Path("my_loose_arm.py").write_text(
        "from toy_envs import Counter\n\nclass Arm(Counter):\n"
        "    def __init__(self, links):\n        super().__init__(links)\n"
    )
    train(f"{SMALL['ppo']} env=my_loose_arm:Arm +env.kwargs.links=5 env.backend=async total_steps=32 run_dir=r")
    assert "Continuing from step 32." in cli("resume r total_steps=64").out
    assert {row[tag] for row in rows("r") for tag in ("episode/return", "eval/return")} == {5}
    assert sorted(path.name for path in Path().iterdir()) == ["my_loose_arm.py", "r"]


def test_an_env_registered_by_the_calling_script_reaches_workers():
    gym.register("Scripted-v3", "toy_envs:Counter", max_episode_steps=2)
    assert train(f"{SMALL['a2c']} env=Scripted env.backend=async total_steps=16")["eval_return"] == 2


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"(?s)worker 0.*env 0 raised.*Traceback.*the arm fell off"),
        slow("exit", "exit code 7"),
        slow("hang", "no answer"),
    ],
)
def test_a_failed_worker_is_reported_and_the_run_resumes(fault, message):
    before = set(psutil.Process().children())
    line = f"{SMALL['a2c']} env=toy_envs:Faulty env.kwargs.fault={fault} env.backend=async env.timeout_seconds=3"
    line += " total_steps=96 checkpoint.every=32 run_dir=r"
    with pytest.raises(RunError, match=message):
        train(line)
    assert set(psutil.Process().children()) == before
    Path("mended").touch()
    assert train(line)["steps"] == 96


def test_sync_equals_gymnasium():
    env, factory = gym.make("Hopper-v5"), EnvFactory("Hopper-v5")
    with make(factory) as envs:
        envs.reset(0)
        env.reset(seed=envs.copies[0].history.seed)
        action = np.full((1, 1, 3), 0.3, np.float32)
        step, (observation, reward, *_) = envs.step(action), env.step(action[0, 0])
    assert np.array_equal(
        step.next_observation["observation"][0, 0], observation.astype("f")
    ) and step.reward == np.float32(reward)


def test_workers_stay_in_step_after_an_error():
    envs = Parts("env=toy_envs:Faulty env.kwargs.fault=raise env.kwargs.at=1 env.backend=async env.num_envs=2").envs
    with pytest.raises(RunError, match="the arm fell off"):
        envs.step(np.zeros((2, 1, 1), np.int64))
    assert envs.reset(0)["observation"].tolist() == [[[0]], [[0]]]
    envs.close()
