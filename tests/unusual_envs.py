"""Envs that share a world, hide a normaliser, pay in vectors, warn, or hold handles."""

import os
import tempfile
import uuid
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np

TANK = {"level": 0.0}


class Tank(gym.Env):
    """Fills by 2 at each of 4 steps, and pays its level: 2 + 4 + 6 + 8 = 20. `store` says where the level is kept."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, store="self", noise=False):
        self.store, self.noise = store, noise
        self.tank = TANK if store == "module" else {}

    def fill(self, level):
        self.tank["level"] = level
        if self.store == "file":
            Path("tank").write_text(str(level))
        return np.array([level, os.urandom(1)[0] % 2 * self.noise], np.float32)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.fill(0.0), {}

    def step(self, action):
        self.age += 1
        level = 2 + (float(Path("tank").read_text()) if self.store == "file" else self.tank["level"])
        return self.fill(level), level, self.age == 4, False, {}


class Cycles(Tank):
    """Its episodes go through `levels` starting levels in turn."""

    def __init__(self, levels):
        super().__init__()
        self.levels, self.episodes = levels, 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes += 1
        return self.fill(float(self.episodes % self.levels)), {}


class Robot(Tank):
    def step(self, action):
        Path("moved").touch()
        return super().step(action)


ONLY_TANK = Tank()
ONLY_BATCH = gym.vector.SyncVectorEnv([Tank, Tank])


def only_tank():
    return gym.Wrapper(ONLY_TANK)


def only_batch():
    return ONLY_BATCH


def normalized(name, where="single", frozen=False):
    def wrapped(env, wrappers):
        env = getattr(wrappers, name)(env)
        env.update_running_mean = not frozen
        return env

    if where == "batch":
        return wrapped(gym.vector.SyncVectorEnv([Tank, Tank]), gym.wrappers.vector)
    if where == "copies":
        return gym.vector.SyncVectorEnv([lambda: wrapped(Tank(), gym.wrappers)] * 2)
    return gym.Wrapper(wrapped(Tank(), gym.wrappers))


class Objectives(Tank):
    """Pays [1, 10, 100] to each agent at each of its 4 steps."""

    def __init__(self, agents=1):
        super().__init__()
        self.agents = agents
        if agents > 1:
            self.observation_space = gym.spaces.Tuple([Tank.observation_space] * agents)
            self.action_space = gym.spaces.Tuple([Tank.action_space] * agents)

    def fill(self, level):
        return super().fill(level) if self.agents == 1 else (super().fill(level),) * self.agents

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.squeeze([[1, 10, 100]] * self.agents), *rest


class Weighted(gym.RewardWrapper):
    def reward(self, reward):
        return reward @ [3, 2, 1]


class Halved(gym.RewardWrapper):
    def reward(self, reward):
        return reward / 2


class Complains(Tank):
    count = 0

    def step(self, action):
        self.count += 1
        warnings.warn("the valve sticks", stacklevel=2)
        warnings.warn(f"reading {self.count} is late", stacklevel=1)
        np.mean([])
        gym.spaces.Box(np.zeros(1), np.ones(1))  # Gymnasium warns that it lowers the precision
        return super().step(action)


class Handles(Tank):
    def __init__(self, counts=False):
        super().__init__()
        name = uuid.uuid4()
        self.session = f"run-{name}"
        self.files = {"model": f"{tempfile.gettempdir()}/model{os.urandom(4).hex()}/level0.xml"}
        self.counts = counts

    def reset(self, seed=None, options=None):
        if self.counts:
            self.files["model"] += "x"
        return super().reset(seed=seed)
