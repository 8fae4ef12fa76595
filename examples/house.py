"""A heat pump in a house, over one day of changing prices and weather, and the thermostat that runs it today."""

import gymnasium as gym
import numpy as np

STEPS = 48  # half hours
MOST_KILOWATTS = 6.0
COMFORT = 19.0  # °C


class House(gym.Env):
    """The reward is minus the bill, in cents. `info["cold"]` has the degree-hours below the comfortable temperature."""

    # The temperatures inside and outside, the price now and in two hours, and the hour.
    observation_space = gym.spaces.Box(-np.inf, np.inf, (5,))
    action_space = gym.spaces.Box(0, MOST_KILOWATTS, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        day = np.random.default_rng(options["day"]) if options else self.np_random
        hours = np.arange(STEPS + 5) / 2
        self.outside = day.uniform(-2, 8) - 3 * np.cos(2 * np.pi * (hours - 3) / 24)
        peaks = sum(np.exp(-((hours - day.normal(hour, 1)) ** 2) / 6) for hour in (8, 18))
        self.price = day.uniform(8, 14) + day.uniform(15, 45) * peaks
        self.inside = day.uniform(19, 21)
        self.time = 0
        return self.observe(), {}

    def observe(self):
        time = self.time
        return np.array([self.inside, self.outside[time], self.price[time], self.price[time + 4], time / 2], np.float32)

    def step(self, action):
        power = float(action[0])
        bill = power / 2 * self.price[self.time]
        self.inside += 0.15 * power - 0.02 * (self.inside - self.outside[self.time])
        self.time += 1
        return self.observe(), -bill, self.time == STEPS, False, {"cold": max(0.0, COMFORT - self.inside) / 2}


def thermostat(observation):
    return MOST_KILOWATTS * np.clip(20 - observation[0], 0, 1)
