"""Envs of OpenAI's Gym."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import SMALL, summary, train

from rltrain.envs.building.construction import adapt_env
from rltrain.envs.factory import EnvFactory
from rltrain.errors import InputError

MODULE = """
import gym
import numpy as np


class Late(gym.Env):
    observation_space = gym.spaces.Box(0, 9, (1,))
    action_space = gym.spaces.Discrete(3)
    wage = 0

    def set_progress(self, step, total_steps):
        self.wage = 2

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.np_random.random(1, "f"), {}

    def step(self, action):
        self.time += 1
        return self.np_random.random(1, "f"), self.wage, self.time == 7, False, {}


class Early(Late):
    def seed(self, seed):
        self.np_random = np.random.default_rng(seed)

    def reset(self):
        return super().reset()[0]

    def step(self, action):
        return *super().step(action)[:3], {}


class Unseeded(Late):
    def reset(self):
        return super().reset(seed=0)[0]

    def step(self, action):
        return *super().step(action)[:3], {}


gym.register("Late-v0", "gym_envs:Late", max_episode_steps=4)
"""


@pytest.mark.parametrize(("name", "expected"), [("Late", 14), ("Early", 14), ("Unseeded", 14), ("Late-v0", 8)])
def test_a_gym_env_trains_and_resumes_through_shimmy(name, expected, cli):
    pytest.importorskip("gym")
    pytest.importorskip("shimmy")
    Path("gym_envs.py").write_text(MODULE)
    assert train(f"{SMALL['a2c']} env=gym_envs:{name} total_steps=16 run_dir=r")["eval_return"] == expected
    assert cli("resume r total_steps=32").code == 0 and not summary("r")["inexact_resumes"]


def test_without_shimmy_the_error_has_the_command_that_installs_it(monkeypatch):
    class Env:
        unwrapped = property(lambda self: self)

    monkeypatch.setitem(sys.modules, "gym", SimpleNamespace(Env=Env))
    monkeypatch.setitem(sys.modules, "shimmy", None)
    with pytest.raises(InputError, match="`pip install shimmy`"):
        adapt_env(EnvFactory("any"), Env())
