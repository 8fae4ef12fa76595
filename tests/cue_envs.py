"""Each of ten steps shows one of two cues and pays 1 for the matching action. A blind policy scores 5."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Cue(gym.Env):
    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def show(self):
        return np.array([self.cue], np.float32)

    def see(self):
        self.cue = int(self.np_random.integers(2))
        return self.show()

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.see(), {}

    def pay(self, action):
        return float(action == self.cue)

    def step(self, action):
        reward = self.pay(action)
        self.age += 1
        return self.see(), reward, self.age == 10, False, {}


class Codes(Cue):
    """As MiniGrid does."""

    observation_space = spaces.Box(0, 255, (7, 7, 3), np.uint8)

    def show(self):
        grid = np.zeros((7, 7, 3), np.uint8)
        grid[3, 3, 0] = 1 + self.cue
        return grid


class Heights(Cue):
    observation_space = spaces.Box(-np.inf, np.inf, (4, 16, 16))

    def show(self):
        return np.full((4, 16, 16), 1000 + self.cue, np.float32)


class Flags(Cue):
    """As MinAtar does."""

    observation_space = spaces.Box(0, 1, (10, 10, 4), bool)

    def show(self):
        flags = np.zeros((10, 10, 4), bool)
        flags[2:8, 2:8, self.cue] = True
        return flags


class Crossed(Cue):
    """One agent, each of whose motors must follow the other one's sensor."""

    observation_space = spaces.Tuple([spaces.Discrete(2)] * 2)
    action_space = spaces.Tuple([spaces.Discrete(2)] * 2)

    def see(self):
        self.cue = tuple(self.np_random.integers(2, size=2).tolist())
        return self.cue

    def pay(self, action):
        return ((action[0] == self.cue[1]) + (action[1] == self.cue[0])) / 2


class Mixed(Cue):
    """The cue asks for a tool, which is never the masked one, and for a force of 10 or 30."""

    action_space = spaces.Dict({"tool": spaces.Discrete(3, start=1), "force": spaces.Box(5, 35, (1,))})
    mask = {"action_mask": {"tool": np.array([1, 1, 0], np.int8)}}

    def reset(self, seed=None, options=None):
        return super().reset(seed=seed)[0], self.mask

    def pay(self, action):
        assert self.action_space.contains(action) and action["tool"] != 3
        return ((action["tool"] == 1 + self.cue) + 1 - abs(action["force"][0] - 10 - 20 * self.cue) / 10) / 2

    def step(self, action):
        return *super().step(action)[:4], self.mask


class Misdeclared(Cue):
    def __init__(self, fault):
        self.fault = fault
        self.observation_space = {
            "dtype": spaces.Box(0, 255, (36, 36, 3), np.uint8),
            "shape": spaces.Box(0, 1, (5, 12)),
        }[fault]

    def show(self):
        return np.full((36, 36, 3), 0.5) if self.fault == "dtype" else np.zeros((12, 5), np.float32)


class MaskMethod(Cue):
    """As sb3-contrib wants it. Only the cue's own action is allowed."""

    def action_masks(self):
        return [self.cue == 0, self.cue == 1]

    def pay(self, action):
        assert action == self.cue, "a masked action was sent"
        return 1.0


class ListMask(Cue):
    """With `terminated` as an array of one."""

    action_space = spaces.MultiDiscrete([2, 4])

    def info(self):
        return {"action_mask": [np.eye(2, dtype=np.int8)[self.cue], np.array([0, 0, 1, 0], np.int8)]}

    def reset(self, seed=None, options=None):
        return super().reset(seed=seed)[0], self.info()

    def pay(self, action):
        return float(action.tolist() == [self.cue, 2])

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        return observation, reward, np.array([terminated]), np.array([truncated]), self.info()


class Mission(Cue):
    observation_space = spaces.Dict({"cue": spaces.Box(0, 1, (2, 2)), "mission": spaces.Text(20)})

    def show(self):
        return {"cue": np.full((2, 2), self.cue, np.float32), "mission": "match"}


class Picky(Cue):
    def __init__(self, size=0):
        assert size > 0


class Respawns(ParallelEnv):
    """Agent a ends at step 2 and is listed again at once. A `strict` env needs an action from all that it lists."""

    metadata = {"name": "respawns"}
    possible_agents = ["a", "b"]

    def __init__(self, strict=False):
        self.strict = strict

    def observation_space(self, agent):
        return Cue.observation_space

    def action_space(self, agent):
        return Cue.action_space

    def for_all(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def reset(self, seed=None, options=None):
        self.agents, self.age = ["a", "b"], 0
        return self.for_all(np.zeros(1, np.float32)), self.for_all({})

    def step(self, actions):
        rewards = {agent: 1.0 + 0 * actions[agent] for agent in (self.agents if self.strict else actions)}
        self.age += 1
        self.agents = self.agents * (self.age < 6)
        terminated = {"a": self.age == 2, "b": False}
        return self.for_all(np.zeros(1, np.float32)), rewards, terminated, self.for_all(self.age == 6), self.for_all({})
