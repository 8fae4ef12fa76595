"""One small task, in whatever units, order and form a user might write it."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

GOAL = np.array([0.5, -0.25])


class Drift(gym.Env):
    """A point that the actions push about. It draws no random numbers, so only the policy makes its copies differ.

    Its numbers are multiples of 1/64, which scaling by a power of two or shifting leaves exact.
    """

    def __init__(self, continuous=False, agents=1, masks=False, goals=False, **units):
        self.continuous, self.agents, self.masks, self.goals = continuous, agents, masks, goals
        self.scale, self.shift = units.pop("scale", 1), units.pop("shift", 0)
        self.pay, self.reach = units.pop("pay", 1), units.pop("reach", 1)
        self.constant, self.order = units.pop("constant", 0), units.pop("order", 1)
        self.branches = units.pop("branches", False)  # a second dimension of the action doubles the push
        self.table = units.pop("table", False)  # a row for each push, which masks turn into a set to pick from
        self.toll = units.pop("toll", 1)
        self.camera = units.pop("camera", False)
        assert not units
        self.reset()
        seen = self.own_view(0)
        parts = [(key, spaces.Box(-np.inf, np.inf, value.shape)) for key, value in seen.items() if key != "action_mask"]
        observation_space = spaces.Dict(parts + [("action_mask", spaces.MultiBinary(3 + 2 * self.branches))] * masks)
        action_space = spaces.Box(self.reach, 3 * self.reach, (1,)) if continuous else spaces.Discrete(3)
        action_space = spaces.MultiDiscrete([3, 2]) if self.branches else action_space
        self.observation_space = spaces.Tuple([observation_space] * agents) if agents > 1 else observation_space
        self.action_space = spaces.Tuple([action_space] * agents) if agents > 1 else action_space

    def own_view(self, agent):
        seen = {
            "achieved_goal": self.position * self.scale + self.shift,
            "desired_goal": GOAL * self.scale + self.shift,
            "clock": np.array([self.steps, self.pushes[agent]]) * self.scale + self.shift,
            "constant": np.array([self.constant]),
        }
        if self.table:
            pushed = self.position + np.array([[-0.25], [0], [0.25]])
            seen["pushed"] = (pushed + np.array([1 / 64, 2])) * self.scale + self.shift  # never a row of zeros
        if self.camera:
            seen["camera"] = np.roll(np.eye(4), self.steps, axis=1)[None] * self.position.sum()
        seen = {key: value.astype(np.float32) for key, value in list(seen.items())[:: self.order]}
        allowed = np.append(np.arange(3) != self.steps % 4, [True, True] * self.branches)
        return seen | ({"action_mask": allowed.astype(np.int8)} if self.masks else {})

    def view(self):
        return tuple(map(self.own_view, range(self.agents))) if self.agents > 1 else self.own_view(0)

    def compute_reward(self, achieved, desired, info):
        distance = np.abs(achieved - desired).sum(-1) / self.scale
        return self.pay * (-1.0 * (distance > 0.3) if self.goals else 0.5 - distance)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.pushes, self.steps = np.zeros(2), np.zeros(self.agents), 0
        return self.view(), {}

    def step(self, action):
        chosen = np.ravel(action)
        if self.branches:
            chosen = 1 + (chosen[::2] - 1) * (1 + chosen[1::2])
        self.pushes = np.round(8 * (chosen / self.reach - 2)) / 8 if self.continuous else chosen - 1.0
        self.position[self.steps % 2] += self.pushes.sum() / 4
        self.steps += 1
        seen = self.own_view(0)
        reward = float(self.compute_reward(seen["achieved_goal"], seen["desired_goal"], {}))
        cost = self.toll * (1 + np.abs(self.pushes).sum())
        return self.view(), reward, bool(self.position[0] < -0.4), self.steps == 7, {"cost": cost}

    def demonstration(self, number):
        """An allowed action that follows from `number`."""
        choice = next(each % 3 for each in (number, number + 1) if not self.masks or each % 3 != self.steps % 4)
        action = np.array([self.reach * (1.25 + 0.75 * choice)], np.float32) if self.continuous else choice
        action = np.array([choice, number // 3 % 2]) if self.branches else action
        return (action,) * self.agents if self.agents > 1 else action


def transposed(observation, action):
    """A transformation that means the same in any units."""
    goals = {key: observation[key].flip(1) for key in ("achieved_goal", "desired_goal")}
    return observation | goals, action


def batched(num_envs, resets="SameStep", **options):
    return gym.vector.SyncVectorEnv([lambda: Drift(**options)] * num_envs, autoreset_mode=resets)
