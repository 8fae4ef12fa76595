"""A batched simulator in torch: push a puck onto a target, in a wind that the actor cannot see.

From this folder: rltrain algo=ppo env=puck:Puck preset=batched eval.metric=success_rate
"""

import gymnasium as gym
import numpy as np
import torch

SECONDS_PER_STEP = 0.1
MAX_STEPS = 50
STATE = ("position", "velocity", "wind", "age")


class Puck:
    single_action_space = gym.spaces.Box(-1, 1, (2,))
    single_observation_space = gym.spaces.Dict(
        {
            "policy": gym.spaces.Box(-np.inf, np.inf, (4,)),  # position and velocity
            "critic": gym.spaces.Box(-np.inf, np.inf, (3,)),  # what only a simulator knows: the wind and the clock
        }
    )

    def __init__(self, num_envs, device="cpu", radius=0.05, curriculum=True):
        self.num_envs = num_envs
        self.device = device
        self.final_radius = radius
        self.radius = radius
        self.curriculum = curriculum
        self.generator = torch.Generator(device)
        self.position = torch.zeros(num_envs, 2, device=device)  # from the target
        self.velocity = torch.zeros(num_envs, 2, device=device)
        self.wind = torch.zeros(num_envs, 2, device=device)
        self.age = torch.zeros(num_envs, 1, device=device)

    def set_progress(self, step, total_steps):
        """The target starts ten times as wide, and has its true size from halfway through the run."""
        if self.curriculum:
            self.radius = self.final_radius * (1 + 9 * max(0, 1 - 2 * step / total_steps))

    def observe(self):
        return {
            "policy": torch.cat([self.position, self.velocity], dim=1),
            "critic": torch.cat([self.wind, self.age / MAX_STEPS], dim=1),
        }

    def restart(self, rows):
        """Drawing for every row, and keeping some, never makes the host wait for a GPU."""
        position, wind = 2 * torch.rand(2, self.num_envs, 2, generator=self.generator, device=self.device) - 1
        rows = rows[:, None]
        self.position = torch.where(rows, position, self.position)
        self.wind = torch.where(rows, 0.2 * wind, self.wind)
        self.velocity = self.velocity * ~rows
        self.age = self.age * ~rows

    def reset(self, seed=None):
        self.generator.manual_seed(seed)
        self.restart(torch.ones(self.num_envs, dtype=torch.bool, device=self.device))
        return self.observe(), {}

    def step(self, action):
        self.velocity = 0.8 * self.velocity + 2 * SECONDS_PER_STEP * (action + self.wind)
        self.position = self.position + SECONDS_PER_STEP * self.velocity
        self.age = self.age + 1
        distance = self.position.norm(dim=1)
        terminated = distance < self.radius
        truncated = self.age[:, 0] >= MAX_STEPS
        reward = terminated.float() - 0.05 * distance
        info = {
            "is_success": terminated,
            "distance": distance,
            "final_obs": self.observe(),  # before any restart, so that a time limit bootstraps from the right state
            "log": {"radius": self.radius},
        }
        self.restart(terminated | truncated)
        return self.observe(), reward, terminated, truncated, info

    def state_dict(self):
        return {name: getattr(self, name) for name in STATE} | {"generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])
        for name in STATE:
            setattr(self, name, state[name])
