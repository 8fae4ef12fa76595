"""Small tasks in the units that users' envs come in. untuned.py trains on them."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Task(gym.Env):
    """A subclass has `begin`, `move` and `show`. `move` returns the reward, and whether the episode has terminated."""

    limit = 50

    def __init__(self):
        self.begin()
        self.observation_space = spaces.Box(-np.inf, np.inf, np.shape(self.show()))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.begin()
        return np.array(self.show(), np.float32), {}

    def step(self, action):
        self.steps += 1
        reward, terminated = self.move(action)
        return np.array(self.show(), np.float32), float(reward), bool(terminated), self.steps == self.limit, {}


class Furnace(Task):
    """Hold a temperature. Kelvins in the thousands stand beside a leak in thousandths, and rewards are about 1e-3."""

    action_space = spaces.Box(0, 5000, (1,))

    def begin(self):
        self.kelvin, self.wanted = self.np_random.uniform(1000, 1600, 2)
        self.leak = self.np_random.uniform(0.001, 0.004)

    def move(self, watts):
        self.kelvin += 0.04 * watts[0] - 30 * self.leak * (self.kelvin - 300)
        return 1e-3 * np.exp(-abs(self.kelvin - self.wanted) / 50), False

    def show(self):
        return self.kelvin, self.wanted, self.leak


class Dial(Task):
    """Say the number that is shown, between 100 and 300. Episodes have ten steps, and each pays up to 1."""

    limit = 10
    action_space = spaces.Box(100, 300, (1,))

    def begin(self):
        self.shown = self.np_random.uniform(100, 300)

    def move(self, said):
        reward = 1 - abs(said[0] - self.shown) / 100
        self.begin()
        return reward, False

    def show(self):
        return [self.shown]


class Beacon(Task):
    """Walk to a beacon, in millimetres. Only arriving pays."""

    action_space = spaces.Box(-200, 200, (2,))

    def begin(self):
        self.position, self.beacon = self.np_random.uniform(-1000, 1000, (2, 2))

    def move(self, stride):
        self.position = np.clip(self.position + stride, -1000, 1000)
        arrived = np.linalg.norm(self.position - self.beacon) < 200
        return arrived * (1 - self.steps / 100), arrived

    def show(self):
        return [*self.position, *self.beacon]


class Coins(Task):
    """Pick up coins on a map of 5 by 5, which is seen as a grid of flags."""

    limit = 30
    action_space = spaces.Discrete(4)

    def begin(self):
        self.position, self.coin = self.np_random.integers(5, size=(2, 2))

    def move(self, direction):
        self.position = np.clip(self.position + [(0, 1), (1, 0), (0, -1), (-1, 0)][direction], 0, 4)
        if found := (self.position == self.coin).all():
            self.coin = self.np_random.integers(5, size=2)
        return found, False

    def show(self):
        grid = np.zeros((2, 5, 5))
        grid[0, *self.position] = grid[1, *self.coin] = 1
        return grid


class Warehouse(Task):
    """Order stock that arrives a day later, for a demand that drifts. A day earns about 1e4."""

    limit = 100
    action_space = spaces.Discrete(5)

    def begin(self):
        self.stock, self.ordered, self.demand = 200, 0, self.np_random.uniform(50, 350)

    def move(self, order):
        sold = min(self.stock, self.np_random.poisson(self.demand))
        self.stock = min(self.stock - sold + self.ordered, 1500)
        self.ordered = 100 * order
        self.demand = np.clip(self.demand + self.np_random.normal(0, 15), 50, 350)
        return 150 * sold - 70 * self.ordered - 15 * self.stock, False

    def show(self):
        return self.stock, self.ordered, self.demand


class Crane(Task):
    """Stop a load at a height. The winch pulls far harder than it pushes, and costs are about 1e4."""

    limit = 80
    action_space = spaces.Box(-2000, 30_000, (1,))

    def begin(self):
        self.millimetres, self.wanted = self.np_random.uniform(2000, 8000, 2)
        self.speed = 0.0  # kilometres a second

    def move(self, newtons):
        self.speed = 0.9 * self.speed + 1e-4 * (newtons[0] / 1000 - 9.81)
        self.millimetres = np.clip(self.millimetres + 1e5 * self.speed, 0, 10_000)
        return -4 * abs(self.millimetres - self.wanted), False

    def show(self):
        return self.millimetres, self.wanted, self.speed


class Battery(Task):
    """Buy and sell power through 500 hours. The charge is in the thousands, and prices and rewards in thousandths."""

    limit = 500
    action_space = spaces.Discrete(3)

    def begin(self):
        self.charge, self.hour, self.price = 0, self.np_random.integers(24), 2e-3

    def move(self, action):
        change = np.clip(1000 * (action - 1), -self.charge, 5000 - self.charge)
        reward = -change / 1000 * self.price * (1 if change > 0 else 0.9)
        self.charge += change
        self.hour += 1
        self.price = 2e-3 + 1e-3 * np.sin(self.hour * np.pi / 12) + self.np_random.normal(0, 2e-4)
        return reward, False

    def show(self):
        return self.charge, self.price, self.hour % 24


def make(name, observations=1.0, rewards=1.0):
    """One of these tasks or of Gymnasium's, with its observations and rewards multiplied."""
    env = globals()[name]() if name in globals() else gym.make(name)
    if observations != 1:
        space = spaces.Box(-np.inf, np.inf, env.observation_space.shape)
        env = gym.wrappers.TransformObservation(env, lambda seen: (seen * observations).astype(np.float32), space)
    return env if rewards == 1 else gym.wrappers.TransformReward(env, lambda reward: reward * rewards)
