"""Envs with costs."""

import os

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from rltrain.callbacks.base import Callback


class Throttle(gym.Env):
    """For ten steps, a throttle a from 0 to 1 earns a, and costs a². Under a limit d, the best return is √(10d).

    `fault` names a step from which the cost is NaN.
    """

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, choices=0, unit=1.0, fault=None):
        self.choices, self.unit, self.fault, self.steps = choices, unit, fault, 0
        self.action_space = spaces.Discrete(choices) if choices else spaces.Box(0, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        throttle = action / (self.choices - 1) if self.choices else float(action[0])
        self.time += 1
        if self.fault:
            self.steps += 1
        cost = np.nan if self.fault and self.steps >= self.fault else self.unit * throttle**2
        info = {"cost": cost, "fuel": {"used": throttle}}
        return np.array([self.time / 10], np.float32), throttle, self.time == 10, False, info


class SixValues(Throttle):
    """Safety-Gymnasium's `step`, with a cost of 2 at each step."""

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        return observation, reward, 2.0, terminated, truncated, {}


def throttles(num_envs, resets="NextStep", **options):
    return gym.vector.SyncVectorEnv([lambda: Throttle(**options)] * num_envs, autoreset_mode=resets)


class SavedThrottles(gym.vector.VectorEnv):
    """The throttle as a simulator that can be saved."""

    single_observation_space = single_action_space = spaces.Box(0, 1, (1,))

    def __init__(self, num_envs):
        self.metadata = {"autoreset_mode": "SameStep"}
        self.num_envs, self.time = num_envs, 0

    def observe(self):
        return np.full((self.num_envs, 1), self.time / 10, np.float32)

    def reset(self, seed=None, options=None):
        self.time = 0
        return self.observe(), {}

    def step(self, actions):
        self.time = (self.time + 1) % 10
        ended = np.full(self.num_envs, self.time == 0)
        return self.observe(), actions[:, 0], ended, np.zeros_like(ended), {"cost": actions[:, 0] ** 2}

    def state_dict(self):
        return {"time": self.time}

    def load_state_dict(self, state):
        self.time = state["time"]


class Sails(SavedThrottles):
    """The throttle earns more in a wind that only the key `wind` shows."""

    single_observation_space = spaces.Dict(time=spaces.Box(0, 1, (1,)), wind=spaces.Box(0, 1, (1,)))

    def observe(self):
        return {"time": super().observe(), "wind": np.linspace(0, 1, self.num_envs, dtype=np.float32)[:, None]}

    def step(self, actions):
        observation, reward, *others = super().step(actions)
        return observation, reward * (1 + observation["wind"][:, 0]), *others


def with_the_wind(observation):
    return observation["wind"]


class SixValuesBatch(gym.vector.VectorWrapper):
    def __init__(self, num_envs, resets="SameStep"):
        super().__init__(throttles(num_envs, resets))

    def step(self, actions):
        observation, reward, terminated, truncated, info = self.env.step(actions)
        return observation, reward, np.full(self.num_envs, 2.0), terminated, truncated, info


class Script(gym.Env):
    """Whatever the policy does, a one-step episode earns and costs what `results` lists for the present `stage`."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)
    stage = 0

    def __init__(self, results=((1, 0),), bid=None):
        self.results = results if bid is None else [(bid, bid)]

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward, cost = self.results[min(Script.stage, len(self.results) - 1)]
        return np.zeros(1, np.float32), float(reward), True, False, {"cost": cost, "fuel": {"used": 0}}


class Gamble(Script):
    """Action 1 earns 1 and costs 1."""

    def step(self, action):
        return np.zeros(1, np.float32), float(action), True, False, {"cost": float(action)}


class NotePrice(Callback):
    def on_end(self, run):
        torch.save(run.algorithm.limit_cost.price, f"price_{os.environ['RANK']}.pt")


class Bias(Callback):
    """Gives the second action's logit a lead of twice `bias`."""

    def __init__(self, bias):
        self.bias = bias

    def on_start(self, run):
        (bias,) = (weight for name, weight in run.algorithm.network.head.named_parameters() if name.endswith("bias"))
        bias.copy_(torch.tensor([-self.bias, self.bias]))
