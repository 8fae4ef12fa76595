"""Envs whose discrete action has several dimensions."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Dials(gym.Env):
    """The observation shows where each dial belongs. The reward is the share of dials that are set there.

    With `masks`, the option after each right one is forbidden, and choosing it is an error.
    """

    def __init__(self, options=(2, 4, 3), binary=False, masks=False, agents=1):
        self.options = np.full(len(options), 2) if binary else np.array(options)
        self.masks, self.agents = masks, agents
        seen = spaces.MultiDiscrete(self.options)
        if masks:
            seen = spaces.Dict({"observation": seen, "action_mask": spaces.MultiBinary(int(self.options.sum()))})
        action = spaces.MultiBinary(len(options)) if binary else spaces.MultiDiscrete(self.options)
        self.own_actions = action
        self.observation_space, self.action_space = (
            spaces.Tuple([space] * agents) if agents > 1 else space for space in (seen, action)
        )

    def view(self, wanted):
        if not self.masks:
            return wanted
        mask = np.concatenate([np.arange(size) != (right + 1) % size for size, right in zip(self.options, wanted)])
        return {"observation": wanted, "action_mask": mask.astype(np.int8)}

    def draw(self):
        self.wanted = self.np_random.integers(self.options, size=(self.agents, len(self.options)))
        return tuple(map(self.view, self.wanted)) if self.agents > 1 else self.view(self.wanted[0])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.draw(), {}

    def step(self, action):
        actions = np.reshape(action, self.wanted.shape)
        assert all(self.own_actions.contains(own) for own in actions)
        assert not (self.masks and (actions == (self.wanted + 1) % self.options).any())
        reward = float((actions == self.wanted).mean())
        self.steps += 1
        return self.draw(), reward, self.steps == 2, False, {}
