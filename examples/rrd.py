"""Randomised return decomposition (Ren et al. 2022): PPO for a task that pays only when an episode is over.

rltrain algo=rrd env=rrd:DelayedParking total_steps=1e5

A model learns a reward for each state, such that an episode's rewards add up to its return. PPO learns from those.
Its YAML is algo/rrd.yaml.
"""

import gymnasium as gym
import torch
from mirror import Parking
from torch import nn

from rltrain.algorithms import PPO, PPOSettings


class RRDSettings(PPOSettings):
    sampled_steps: int = 32  # of each episode
    kept_episodes: int = 256
    model_updates: int = 16  # for each rollout
    width: int = 64


class RRD(PPO):
    settings: RRDSettings

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.encoder = self.build_encoder().requires_grad_(False)
        size = self.encoder.size
        self.model = nn.Sequential(nn.Linear(size, settings.width), nn.ReLU(), nn.Linear(settings.width, 1))
        self.model_step = self.gradient_step(self.model_loss, self.optimize(self.model.parameters()), "model")
        # These describe the episode in progress in each env. They get their shapes from the first step.
        self.sample = self.total = self.length = 0.0
        # These hold the latest finished episodes. The first is blank, so that there is always one to train on.
        self.samples = torch.zeros(1, settings.sampled_steps, size)
        self.mean_rewards = torch.zeros(1)

    def learning_reward(self, rollout):
        """Return the model's reward in place of the env's. Each tensor of the rollout is [steps, envs, agents, ...]."""
        inputs = self.encoder(rollout.next_observation)
        for step in zip(inputs, super().learning_reward(rollout), rollout.done):
            self.record(*step)
        for indices in self.random.integers(0, len(self.samples), self.settings.model_updates, 32):
            self.model_step(self.samples[indices], self.mean_rewards[indices])
        return self.model(inputs).squeeze(-1)

    def record(self, inputs, reward, done):
        """Keep a uniform sample of each episode's steps: step t takes each place in it with probability 1 / t."""
        self.total = self.total + reward
        self.length = self.length + torch.ones_like(reward)
        replaces = self.random.uniform(*reward.shape, self.settings.sampled_steps) * self.length[..., None] < 1
        self.sample = torch.where(replaces[..., None], inputs[..., None, :], self.sample)
        if done.any():
            kept = self.settings.kept_episodes
            self.samples = torch.cat([self.samples, self.sample[done]])[-kept:]
            self.mean_rewards = torch.cat([self.mean_rewards, (self.total / self.length)[done]])[-kept:]
            self.total, self.length = self.total * ~done, self.length * ~done

    def model_loss(self, samples, mean_rewards):
        """Return (mean r̂(s′) − R / T)², where the mean is over an episode's sampled steps."""
        loss = ((self.model(samples).mean((1, 2)) - mean_rewards) ** 2).mean()
        return loss, {"loss/reward_model": loss}


class DelayedParking(gym.Wrapper):
    """The task of mirror.py, with all of an episode's reward paid on its last step."""

    def __init__(self):
        super().__init__(Parking())

    def reset(self, **options):
        self.owed = 0.0
        return super().reset(**options)

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        self.owed += reward
        return observation, self.owed if terminated or truncated else 0.0, terminated, truncated, info
