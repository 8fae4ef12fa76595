"""Tiny envs whose right answers are known. Tests name them as toy_envs:Class."""

import os
import time
from collections import deque

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

WIDE = spaces.Box(-np.inf, np.inf, (1,), np.float32)


class Counter(gym.Env):
    """Shows 0, 1, ... `length` and then ends, with reward 1 a step."""

    observation_space, action_space = WIDE, spaces.Discrete(2)

    def __init__(self, length=3, terminate=True, truncate=False, in_place=False, continuous=False):
        self.length, self.terminate, self.truncate, self.in_place = length, terminate, truncate, in_place
        self.array = np.zeros(1, np.float32)
        if continuous:
            self.action_space = spaces.Box(-1, 1, (1,))

    def see(self):
        self.array = self.array if self.in_place else self.array.copy()
        self.array[0] = self.count
        return self.array

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.see(), {}

    def step(self, action):
        self.count += 1
        over = self.count == self.length
        return self.see(), 1.0, over and self.terminate, over and self.truncate, {}


class Faulty(Counter):
    """Goes wrong at its step `at`, unless a file named `mended` is in the working folder."""

    def __init__(self, fault=None, at=37, **kwargs):
        super().__init__(length=10, **kwargs)
        self.fault, self.at, self.steps = fault, at, 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps += 1
        if self.steps == self.at and not os.path.exists("mended"):
            if self.fault == "raise":
                raise ValueError("the arm fell off")
            if self.fault == "exit":
                os._exit(7)
            if self.fault == "hang":
                time.sleep(60)
            observation = observation * (np.nan if self.fault == "nan" else 1)
            reward = {"inf": np.inf, "huge": 1e30}.get(self.fault, reward)
        return observation, reward, *rest


class OldGym(Counter):
    def step(self, action):
        return self.see(), 1.0, False, {}


class Unseeded(Counter):
    def see(self):
        return np.frombuffer(os.urandom(1), np.uint8).astype(np.float32)


class Remembers(Counter):
    """Its reset depends on how many came before."""

    resets = 0

    def reset(self, seed=None, options=None):
        self.resets += 1
        return super().reset(seed=seed)

    def see(self):
        return np.array([self.count + self.resets], np.float32)


SPACES = {
    "offset": lambda: spaces.Discrete(3, start=-1),
    "multi": lambda: spaces.MultiDiscrete([3, 2], start=[1, -1]),
    "binary": lambda: spaces.MultiBinary(3),
    "box": lambda: spaces.Box(np.array([0.0, 10.0]), np.array([1.0, 30.0]), dtype=np.float64),
    "matrix": lambda: spaces.Box(-3, 3, (2, 2), np.int32),
    "unbounded": lambda: spaces.Box(np.array([-1, -np.inf]), np.array([1, np.inf]), dtype=np.float64),
    "huge": lambda: spaces.Box(-3.4e38, 3.4e38, (1,)),
    "hwc": lambda: spaces.Box(0, 255, (36, 36, 3), np.uint8),
    "chw": lambda: spaces.Box(0, 1, (2, 16, 16), np.float32),
    "nested": lambda: spaces.Dict(
        {
            "eye": spaces.Box(0, 255, (36, 36, 1), np.uint8),
            "body": spaces.Tuple([spaces.Discrete(3, start=2), spaces.Dict({"joints": spaces.Box(-1, 1, (2,))})]),
            "flags": spaces.MultiBinary(2),
        }
    ),
}


class Strict(gym.Env):
    """Random observations from one space; raises on any action outside another."""

    seen = None  # a test that wants the actions puts a set here

    def __init__(self, observation="offset", action="offset"):
        self.observation_space, self.action_space = SPACES[observation](), SPACES[action]()

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.count = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        if Strict.seen is not None:
            Strict.seen.add(tuple(np.ravel(action).tolist()))
        self.count += 1
        return self.observation_space.sample(), float(np.sum(action)) / 10, False, self.count == 7, {}


class Match(gym.Env):
    """One step: answer the cue. A continuous answer must reach 10 or 30, far outside ±1."""

    observation_space = spaces.Discrete(2)

    def __init__(self, continuous=False):
        self.continuous = continuous
        self.action_space = spaces.Box(5, 35, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.cue, {}

    def step(self, action):
        reward = 1 - abs(action[0] - 10 - 20 * self.cue) / 10 if self.continuous else action == self.cue
        return self.cue, float(reward), True, False, {}


class Recall(gym.Env):
    """The cue shows at the first step only, and is asked for at the last."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def __init__(self, continuous=False, length=4):
        self.continuous, self.length = continuous, length
        if continuous:
            self.action_space = spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.count = int(self.np_random.integers(2)), 0
        return np.array([2 * self.cue - 1], np.float32), {}

    def step(self, action):
        self.count += 1
        over = self.count == self.length
        reward = action[0] * (2 * self.cue - 1) if self.continuous else action == self.cue
        return np.zeros(1, np.float32), float(over and reward), over, False, {}


class Masked(gym.Env):
    """Allows a random subset of four actions, and raises on any other."""

    action_space = spaces.Discrete(4)

    def __init__(self, where="observation"):
        self.where, self.observation_space = where, WIDE
        if where == "observation":
            self.observation_space = spaces.Dict({"x": WIDE, "action_mask": spaces.MultiBinary(4)})

    def see(self):
        self.mask = (self.np_random.permutation(4) < self.np_random.integers(1, 4)).astype(np.int8)
        x = self.np_random.normal(size=1).astype(np.float32)
        return (
            ({"x": x, "action_mask": self.mask}, {}) if self.where == "observation" else (x, {"action_mask": self.mask})
        )

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        observation, info = self.see()
        return observation, {} if self.where == "late" else info

    def step(self, action):
        assert self.where == "late" or self.mask[action], "a masked action was sent"
        self.count += 1
        observation, info = self.see()
        return observation, float(action), False, self.count == 5, info


class Film(gym.Env):
    """Every pixel shows a frame number: 1, 2, 3, then a time limit, then 10, 11, 12, and so on."""

    observation_space, action_space = spaces.Box(0, 255, (16, 16), np.uint8), spaces.Discrete(2)
    episode = -1

    def reset(self, seed=None, options=None):
        self.episode += 1
        self.first = self.frame = max(1, self.episode * 10 % 250)
        return np.full((16, 16), self.frame, np.uint8), {}

    def step(self, action):
        self.frame += 1
        return np.full((16, 16), self.frame, np.uint8), 0.0, False, self.frame == self.first + 2, {}


class Lives(Counter):
    """Three lives of two steps, with a reward of 10 in each."""

    def reset(self, seed=None, options=None):
        return super().reset(seed=seed)[0], {"lives": 3}

    def step(self, action):
        self.count += 1
        return self.see(), 10.0 * (self.count % 2), self.count == 6, False, {"lives": 3 - self.count // 2}


class Painter(Counter):
    """Renders; with `crash_after`, its renderer kills the process at that frame."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, render_mode=None, crash_after=None):
        super().__init__(length=9)
        self.render_mode, self.crash_after = render_mode, crash_after

    def render(self):
        if self.count == self.crash_after:
            os.abort()
        return np.full((33, 47, 3), 20 * self.count, np.uint8)


class Leavers(ParallelEnv):
    """Agent a (3 inputs) terminates at step 2; b (5 inputs) is truncated at step 4. Reward 1 a step."""

    metadata, possible_agents = {"name": "leavers"}, ["a", "b"]

    def __init__(self, continuous=False, untidy=False):
        self.untidy = untidy  # it goes on listing the agents that are done
        self.seen = {"a": spaces.Box(0, 9, (3,)), "b": spaces.Box(0, 9, (5,))}
        self.done = {"a": spaces.Discrete(2), "b": spaces.Discrete(4)}
        if continuous:
            self.done = {"a": spaces.Box(0, 1, (1,)), "b": spaces.Box(-2, 2, (3,))}

    def observation_space(self, agent):
        return self.seen[agent]

    def action_space(self, agent):
        return self.done[agent]

    def see(self):
        return {agent: np.full(self.seen[agent].shape, self.count, np.float32) for agent in self.agents}

    def reset(self, seed=None, options=None):
        self.agents, self.count = ["a", "b"], 0
        return self.see(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.agents = self.agents if not self.untidy else ["a", "b"][self.count >= 2 :]
        assert list(actions) == self.agents and all(self.done[agent].contains(actions[agent]) for agent in actions)
        self.count += 1
        terminated = {agent: agent == "a" and self.count == 2 for agent in self.agents}
        truncated = dict.fromkeys(self.agents, self.count == 4)
        result = (
            self.see(),
            dict.fromkeys(self.agents, 1.0),
            terminated,
            truncated,
            {agent: {} for agent in self.agents},
        )
        self.agents = [agent for agent in self.agents if not terminated[agent] and not truncated[agent]]
        self.agents = ["a", "b"] if self.untidy else self.agents
        return result

    def state(self):
        return np.array([self.count], np.float32)


class Neighbours(gym.Env):
    """Stacked agents. Each sees one number, and earns the next agent's. With `team`, all earn their sum."""

    def __init__(self, agents=2, length=1, team=False):
        self.n_agents, self.length, self.team = agents, length, team
        self.observation_space, self.action_space = spaces.Box(-1, 1, (agents, 1)), spaces.MultiDiscrete([2] * agents)

    def see(self):
        self.numbers = self.np_random.uniform(-1, 1, (self.n_agents, 1)).astype(np.float32)
        return self.numbers

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.see(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.count += 1
        reward = float(self.numbers.sum()) if self.team else np.roll(self.numbers[:, 0], -1)
        return self.see(), reward, self.count == self.length, False, {}


class Matches(Neighbours):
    """Each agent is paid for answering whether its own number is positive."""

    def step(self, action):
        reward = (action == (self.numbers[:, 0] > 0)).astype(float)
        return super().step(action)[0], reward, True, False, {}


class TwoStep(gym.Env):
    """Rashid et al. 2018: the first agent picks a game that always pays 7, or one that pays 8 if both then take 1."""

    n_agents = 2
    observation_space, action_space = spaces.Box(0, 1, (2, 3)), spaces.MultiDiscrete([2, 2])

    def state(self):
        return np.eye(3, dtype=np.float32)[self.game]

    def reset(self, seed=None, options=None):
        self.game = 0
        return np.stack([self.state()] * 2), {}

    def step(self, action):
        reward, over = (0.0, 7.0, (0.0, 1.0, 8.0)[action.sum()])[self.game], self.game > 0
        self.game = self.game or 1 + action[0]
        return np.stack([self.state()] * 2), reward, over, False, {}


class Dropouts(Neighbours):
    """The first agent terminates at step 1 and the second at 3. The env pays both at every step."""

    def step(self, action):
        return super().step(action)[0], np.ones(2), np.array([True, self.count == 3]), False, {}


class Keyed(Match):
    """Its info names the cue, as a second view for a discriminator."""

    def reset(self, seed=None, options=None):
        return super().reset(seed=seed)[0], {"view": np.array([self.cue, 0.0])}

    def step(self, action):
        return *super().step(action)[:4], {"view": np.array([self.cue, 1.0 + action])}


class Doubled(gym.RewardWrapper):
    def __init__(self, env, factor=2):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return self.factor * reward


class Sloppy(Counter):
    observation_space = spaces.Box(0, 1, (1,), np.float32)

    def see(self):
        return np.array([self.count], np.float64)


class Told(Counter):
    """Takes any arguments, and pays the length of their text."""

    heard = deque(maxlen=0)  # a test that wants them puts a list here

    def __init__(self, **kwargs):
        super().__init__(length=1)
        self.kwargs = kwargs
        self.heard.append(kwargs)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(len(repr(self.kwargs))), *rest
