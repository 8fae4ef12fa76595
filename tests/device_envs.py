"""Envs for the tests on a second device."""

import torch
from gymnasium import spaces
from toy_envs import Strict


class Gearbox(Strict):
    """Random categorical and continuous observations. An action picks a gear and pushes."""

    def __init__(self):
        self.observation_space = spaces.Dict(
            {"gear": spaces.Discrete(3), "lamps": spaces.MultiDiscrete([2, 4]), "speed": spaces.Box(-1, 1, (2,))}
        )
        self.action_space = spaces.Dict({"gear": spaces.Discrete(3), "push": spaces.Box(-2, 2, (2,))})

    def step(self, action):
        assert self.action_space.contains(action), action
        self.count += 1
        reward = float(action["gear"] + action["push"].sum())
        return self.observation_space.sample(), reward, self.count == 5, False, {}


class Drift:
    """A batched simulator that makes its own device wait for nothing."""

    single_observation_space = spaces.Box(-9, 9, (1,))
    single_action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, num_envs, device):
        self.num_envs = num_envs
        self.position = torch.zeros(num_envs, 1, device=device)

    def reset(self, seed=None):
        self.position = torch.zeros_like(self.position)
        return self.position, {}

    def step(self, action):
        reached = self.position + action.abs() + 0.5
        ended = reached[:, 0] > 2
        self.position = reached * ~ended[:, None]
        return self.position, reached[:, 0], ended, ended & False, {"final_obs": reached}
