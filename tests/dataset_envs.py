"""Envs to record, and a way to write a Minari dataset by hand."""

import warnings

import gymnasium as gym
import minari
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

LINE = spaces.Box(-9, 9, (1,))


def save_episodes(name, env, episodes):
    with warnings.catch_warnings(action="ignore"):  # it asks for an author and a link
        minari.create_dataset_from_buffers(
            name,
            [EpisodeBuffer(**episode) for episode in episodes],
            observation_space=env.observation_space,
            action_space=env.action_space,
        )


def write_dataset(name, env, expert):
    """One episode, which the env must end."""
    observations, steps = [env.reset(seed=0)[0]], []
    while not steps or not any(steps[-1][2:]):
        action = expert(env)
        observation, *outcome, _ = env.step(action)
        observations.append(observation)
        steps.append((action, *outcome))
    columns = dict(zip(("actions", "rewards", "terminations", "truncations"), map(np.array, zip(*steps))))
    save_episodes(name, env, [columns | {"observations": np.array(observations)}])


class Ledge(gym.Env):
    """Action 0 falls into a pit, 1 waits, and 2 walks to the goal in four steps. The pit and the goal terminate."""

    observation_space = LINE
    action_space = spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.place = self.age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.age += 1
        self.place = self.place + action - 1 if action else -1
        return np.float32([self.place]), -1.0 if action else -99.0, self.place in (-1, 4), self.age == 20, {}


class Crew(gym.Env):
    """Three agents for three steps, each of which pays 6. The first terminates after one step.

    At step t, agent i may not take the option (t + i) % 3. The last step has no mask.
    """

    observation_space = spaces.Tuple([LINE] * 3)

    def __init__(self, shared=True, options=(3, 3, 3)):
        self.shared = shared
        self.options = options
        self.action_space = spaces.Tuple([spaces.Discrete(count) for count in options])

    def see(self):
        masks = [np.arange(count) != (self.age + agent) % 3 for agent, count in enumerate(self.options)]
        return (np.float32([self.age]),) * 3, {"action_mask": masks} if self.age < 3 else {}

    def reset(self, seed=None, options=None):
        self.age = 0
        return self.see()

    def step(self, action):
        self.age += 1
        observation, info = self.see()
        return observation, 6.0 if self.shared else [6.0] * 3, [True, False, self.age == 3], self.age == 3, info


class Shift(gym.Env):
    """Three steps, with its masks from a method. At step t, the gear t is not allowed."""

    observation_space = LINE

    def __init__(self, nested=False):
        self.nested = nested
        gear = spaces.Discrete(3, start=1)
        self.action_space = spaces.Dict(gear=gear, push=spaces.Box(0, 4, (1,))) if nested else gear

    def action_masks(self):
        mask = np.arange(3) != self.age
        return {"gear": mask, "push": None} if self.nested else mask

    def reset(self, seed=None, options=None):
        self.age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.age += 1
        return np.zeros(1, np.float32), 0.0, self.age == 3, False, {}
