"""Tiny tasks for learning from a teacher, and their teachers."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces


class Hidden(gym.Env):
    """Shows x, and a coin of ±1 under a privileged key. The reward is best at the action 2."""

    observation_space = spaces.Dict(x=spaces.Box(-1, 1, (1,)), privileged=spaces.Box(-1, 1, (1,)))
    action_space = spaces.Box(-4, 4, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw(), {}

    def draw(self):
        return {
            "x": self.np_random.uniform(-1, 1, 1).astype("f"),
            "privileged": self.np_random.choice([-1, 1], 1).astype("f"),
        }

    def step(self, action):
        return self.draw(), -abs(float(action[0]) - 2), True, False, {}


def with_coin(observation):
    return observation["x"] + observation["privileged"]


def answers_the_cue(observation):
    return int(observation[0] > 0)


class Remembers:
    """Solves toy_envs:Recall, whose cue shows only at the first step."""

    def reset(self):
        self.cue = None

    def act(self, observation):
        self.cue = self.cue or observation[0]
        return int(self.cue > 0)


class Alternates:
    """Its answer depends on the step of the episode, and on a draw from NumPy's global generator."""

    def reset(self):
        self.steps = 0

    def act(self, observation):
        self.steps += 1
        return (self.steps + (np.random.rand() < 0.2)) % 2


class CountsUnsaved:
    def reset(self, done=None):
        self.steps = torch.zeros(1) if done is None else self.steps * ~done

    def act_batch(self, observations):
        self.steps = self.steps + torch.ones(len(observations["price"]))
        return self.steps[:, None] + torch.rand(len(self.steps), 1)

    def act(self, observation):
        raise AssertionError("act_batch serves")


class Counts(CountsUnsaved):
    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]
