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


class Glider(Task):
    """Hold an altitude through gusts. Pressure is about 1e5 and barely moves, and a step costs about 1e-3."""

    limit = 60
    action_space = spaces.Box(-0.02, 0.05, (1,))

    def begin(self):
        self.metres, self.wanted = self.np_random.uniform(900, 1100, 2)
        self.climb = 0.0

    def move(self, elevator):
        self.climb = 0.7 * self.climb + 150 * (elevator[0] - 0.005) + self.np_random.normal(0, 0.3)
        self.metres = np.clip(self.metres + self.climb, 700, 1300)
        return -2e-5 * abs(self.metres - self.wanted), False

    def show(self):
        return 101_325 - 12 * self.metres, self.wanted / 1000, self.climb * 196.85, 9.81


class Mixer(Task):
    """Set two valves so that a tank has the warmth and the level that are asked for. A good step earns about 500."""

    limit = 40
    action_space = spaces.Box(np.zeros(2, "f"), np.array([0.004, 9000], "f"))

    def begin(self):
        self.state, self.wanted = self.np_random.uniform(0.2, 0.8, (2, 2))

    def move(self, valves):
        hot, cold = valves / self.action_space.high
        self.state = 0.75 * self.state + 0.25 * np.array([0.5 + 0.7 * (hot - cold), (hot + cold) / 2])
        return 500 * (1 - 3 * np.linalg.norm(self.state - self.wanted)), False

    def show(self):
        return 280 + 60 * self.state[0], 2e4 * self.state[1], 10 + 60 * self.wanted[0], 0.002 * self.wanted[1]


class Shuttle(Task):
    """Brake or push a shuttle to a halt at a platform, which ends the episode and pays 5,000. Time costs too."""

    limit = 60
    action_space = spaces.Discrete(3)

    def begin(self):
        self.metres, self.platform = self.np_random.uniform(20_000, 20_600, 2)
        self.speed = 0.0

    def move(self, lever):
        self.speed = 0.8 * self.speed + 12 * (lever - 1)
        self.metres = np.clip(self.metres + self.speed, 19_800, 20_800)
        gap = abs(self.metres - self.platform)
        has_halted = gap < 25 and abs(self.speed) < 10
        return 5000 * has_halted - 20 - gap / 3, has_halted

    def show(self):
        return self.metres, self.platform, self.speed / 3e5


class Servers(Task):
    """Switch servers on and off as a load drifts. Requests are in the millions, and a step costs about 0.01."""

    limit = 100
    action_space = spaces.Discrete(3)

    def begin(self):
        self.running, self.load = self.np_random.integers(1, 11), self.np_random.uniform(1e6, 9e6)

    def move(self, switch):
        self.running = np.clip(self.running + switch - 1, 1, 10)
        dropped = max(0, self.load / 1e6 - self.running)
        self.load = np.clip(self.load + self.np_random.normal(0, 4e5), 1e6, 9e6)
        return -1e-3 * self.running - 5e-3 * dropped, False

    def show(self):
        return self.load, self.running, 0.35 + 0.01 * self.running


class Team(Task):
    """Several agents with one reward. `show` gives a row for each."""

    n_agents = 2


class Couriers(Team):
    """Two couriers are to stand at two doors along a street, in millimetres, whichever takes which."""

    limit = 20
    action_space = spaces.MultiDiscrete([3, 3])

    def begin(self):
        self.places, self.doors = self.np_random.uniform(5000, 15_000, (2, 2))

    def move(self, steps):
        self.places = np.clip(self.places + 1000 * (steps - 1), 5000, 15_000)
        return -1e-6 * np.abs(self.places[:, None] - self.doors).min(0).sum(), False

    def show(self):
        return [[*places, *self.doors] for places in (self.places, self.places[::-1])]


class Tugs(Team):
    """Two tugs bring a barge to a berth. One pulls it east or west and the other north or south."""

    limit = 25
    action_space = spaces.MultiDiscrete([3, 3])

    def begin(self):
        self.offset, self.drift = self.np_random.uniform(-1, 1, 2), np.zeros(2)

    def move(self, pulls):
        self.drift = 0.6 * self.drift + 0.08 * (pulls - 1)
        self.offset = np.clip(self.offset + self.drift, -2, 2)
        return -3000 * np.linalg.norm(self.offset), False

    def show(self):
        return np.stack([53.5 + 0.002 * self.offset, 900 * self.drift], axis=1)


class Turbines(Team):
    """Three turbines each turn to a wind of their own, and the farm earns about 0.002 a step."""

    limit = 30
    n_agents = 3
    action_space = spaces.MultiDiscrete([3, 3, 3])

    def begin(self):
        self.yaw, self.wind = self.np_random.uniform(150, 250, (2, 3))

    def move(self, turns):
        self.yaw = np.clip(self.yaw + 8 * (turns - 1), 100, 300)
        self.wind = np.clip(self.wind + self.np_random.normal(0, 2, 3), 150, 250)
        return 1e-3 * np.exp(-np.abs(self.yaw - self.wind) / 30).sum(), False

    def show(self):
        return np.stack([60 * self.yaw, np.radians(self.wind), np.full(3, 50)], axis=1)


class Feeders(Team):
    """Two plants raise or lower their output so that together they meet a demand in the tens of thousands."""

    limit = 30
    action_space = spaces.MultiDiscrete([3, 3])

    def begin(self):
        self.output, self.demand = self.np_random.uniform(0, 30_000, 2), self.np_random.uniform(10_000, 50_000)

    def move(self, changes):
        self.output = np.clip(self.output + 1500 * (changes - 1), 0, 30_000)
        self.demand = np.clip(self.demand + self.np_random.normal(0, 500), 10_000, 50_000)
        return -abs(self.output.sum() - self.demand), False

    def show(self):
        return [[own, 50 + 1e-5 * (self.output.sum() - self.demand)] for own in self.output]


def make(name, observations=1.0, rewards=1.0):
    """One of these tasks or of Gymnasium's, with its observations and rewards multiplied."""
    env = globals()[name]() if name in globals() else gym.make(name)
    if observations != 1:
        space = spaces.Box(-np.inf, np.inf, env.observation_space.shape)
        env = gym.wrappers.TransformObservation(env, lambda seen: (seen * observations).astype(np.float32), space)
    return env if rewards == 1 else gym.wrappers.TransformReward(env, lambda reward: reward * rewards)
