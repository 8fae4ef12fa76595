"""A value that means nothing stops the run, in every kind of env."""

import gymnasium as gym
import numpy as np
import pytest
from harness import make

from rltrain.envs.factory import EnvFactory
from rltrain.errors import InputError

SEEN = gym.spaces.Box(0, 1, (1,))
CHOICE = gym.spaces.Discrete(2)
NAMES = "observation", "reward", "terminated", "truncated"


class Solo(gym.Env):
    """The value at `place` in each step's result is `value`."""

    observation_space, action_space = SEEN, CHOICE

    def __init__(self, place, value):
        self.sound = [np.ones(1, np.float32), 1.0, False, False]
        self.spoiled = [value if index == place else sound for index, sound in enumerate(self.sound)]

    def reset(self, seed=None, options=None):
        return self.sound[0], {}

    def step(self, action):
        return *self.spoiled, {}


class Pair(Solo):
    """Only the second agent's is spoiled. With `leaves`, that agent terminates on a first, sound step."""

    observation_space, action_space = gym.spaces.Tuple([SEEN] * 2), gym.spaces.Tuple([CHOICE] * 2)

    def __init__(self, place, value, leaves=False):
        super().__init__(place, value)
        self.leaves = leaves

    def reset(self, seed=None, options=None):
        return (self.sound[0],) * 2, {}

    def step(self, action):
        second = [None, 1.0, True, False] if self.leaves else self.spoiled
        self.leaves = False
        return *zip(self.sound, second), {}


class Zoo:
    possible_agents = ("a", "b")

    def __init__(self, **kwargs):
        self.pair = Pair(**kwargs)
        self.unwrapped = self

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return CHOICE

    def reset(self, seed=None, options=None):
        self.agents = ["a", "b"]
        return dict(zip("ab", self.pair.reset()[0])), {}

    def step(self, actions):
        if self.pair.leaves:
            self.agents = ["a"]
        return *(dict(zip("ab", column)) for column in self.pair.step(actions)[:4]), {}

    def close(self):
        """It holds nothing."""


def second_step(name, backend="sync", **kwargs):
    with make(EnvFactory(name if ":" in name else f"{__name__}:{name}", kwargs), backend) as envs:
        envs.reset(0)
        action = np.zeros((1, envs.spaces.num_agents, 1), np.int64)
        envs.step(action)
        return envs.step(action)


@pytest.mark.parametrize("name", ["Solo", "Pair", "Zoo"])
@pytest.mark.parametrize(
    ("place", "value"),
    [(0, None), (1, None), (1, "1"), *((place, value) for place in (2, 3) for value in (None, np.nan, 0.5, "False"))],
)
def test_an_env_that_returns_an_invalid_value_is_refused(name, place, value):
    with pytest.raises(InputError, match=NAMES[place]):
        second_step(name, place=place, value=value)


@pytest.mark.parametrize(
    ("place", "value"), [(0, None), (1, None), *((place, value) for place in (2, 3) for value in (None, "nan", 0.5))]
)
def test_a_simulator_that_returns_an_invalid_value_is_refused(place, value):
    with pytest.raises(InputError, match=NAMES[place]):
        second_step("simulators:Spoiled", "batched", place=place, value=value)


@pytest.mark.parametrize("name", ["Pair", "Zoo"])
@pytest.mark.parametrize("place", range(4))
def test_an_agent_that_has_left_needs_no_values(name, place):
    step = second_step(name, place=place, value=None, leaves=True)
    assert step.observation["alive"].tolist() == [[True, False]] and step.reward.tolist() == [[1, 0]]


@pytest.mark.parametrize("value", [1, 1.0, np.True_, np.ones(1)])
def test_a_flag_may_be_a_whole_number(value):
    assert second_step("Solo", place=2, value=value).terminated.all()
