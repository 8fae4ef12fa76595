"""Envs as a user would write them, for the benchmark. It imports no rltrain, so that a peer can step them too."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Cheetah(gym.Wrapper):
    """HalfCheetah inside a wrapper, which keeps it from any native backend."""

    def __init__(self):
        super().__init__(gym.make("HalfCheetah-v5"))

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward - 0.01 * abs(observation[1]), terminated, truncated, info


class BangBangCheetah(gym.ActionWrapper):
    """HalfCheetah, with each of its six motors at full reverse, off or at full power."""

    def __init__(self):
        super().__init__(gym.make("HalfCheetah-v5"))
        self.action_space = spaces.MultiDiscrete([3] * 6)

    def action(self, action):
        return (action - 1).astype(np.float32)


class Corridor(gym.Env):
    """A step takes about a microsecond, so the trainer's own work is all that counts."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.position += 1 if action else -1
        self.steps += 1
        return self.observe(), float(self.position == 20), self.position == 20, self.steps == 100, {}

    def observe(self):
        return np.array([self.position / 20, self.steps / 100], np.float32)


class WindyCorridor(Corridor):
    """It draws from NumPy's global generator at every step."""

    def step(self, action):
        self.position -= np.random.random() < 0.1
        return super().step(action)


class DrawnCorridor(Corridor):
    """It draws a picture of itself."""

    observation_space = spaces.Box(0, 255, (64, 64, 3), np.uint8)

    def observe(self):
        rows, columns = np.ogrid[:64, :64]
        distance = np.hypot(rows - self.steps * 0.6, columns - 32 - self.position)
        return (255 * np.exp(-distance[..., None] / (2, 4, 8))).astype(np.uint8)


class Flock(gym.Env):
    """Four agents steer toward the centre and keep apart."""

    n_agents = 4
    observation_space = spaces.Box(-np.inf, np.inf, (4, 10))
    action_space = spaces.Box(-1, 1, (4, 2))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.positions = self.np_random.uniform(-1, 1, (4, 2))
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.positions += 0.05 * action
        self.steps += 1
        crowding = (np.linalg.norm(self.positions - self.positions[:, None], axis=-1) < 0.1).sum(1) - 1
        return self.observe(), -np.linalg.norm(self.positions, axis=1) - crowding, False, self.steps == 100, {}

    def observe(self):
        offsets = (self.positions - self.positions[:, None]).reshape(4, -1)
        return np.concatenate([self.positions, offsets], axis=1, dtype=np.float32)


def forward(observation):
    """A teacher for the corridor."""
    return 1
