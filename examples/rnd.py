"""Random network distillation (Burda et al. 2019): PPO with a bonus for states that it has seldom seen.

rltrain algo=rnd env=maze:Maze preset=plain total_steps=2e5

Its YAML is algo/rnd.yaml.
"""

from itertools import pairwise

import torch
from torch import nn

from rltrain.algorithms import PPO, PPOSettings


class RNDSettings(PPOSettings):
    task_coef: float = 2.0
    bonus_coef: float = 1.0
    bonus_gamma: float = 0.99
    width: int = 64


class RND(PPO):
    settings: RNDSettings

    def __init__(self, settings, context):
        super().__init__(settings, context)
        width = settings.width
        self.encoder = self.build_encoder().requires_grad_(False)
        size = self.encoder.size
        self.target = mlp(size, width, width).requires_grad_(False)
        self.predictor = mlp(size, width, width, width)
        self.bonus_critic = mlp(size, width, width, 1)
        self.feature_moments = RunningMoments(size)
        self.sum_moments = RunningMoments(1)
        self.running_sum = 0.0
        optimizer = self.optimize([*self.predictor.parameters(), *self.bonus_critic.parameters()])
        self.bonus_step = self.gradient_step(self.bonus_loss, optimizer, "bonus")

    def update(self, rollout):
        """Each tensor of the rollout is [steps, envs, agents, ...]."""
        settings = self.settings
        self.feature_moments.update(self.encoder(rollout.next_observation))
        seen = self.whiten(rollout.observation)
        reached = self.whiten(rollout.next_observation)
        error = self.prediction_error(reached)
        self.sum_moments.update(self.discounted_sums(error))
        bonus = error / self.sum_moments.std()

        # Curiosity ignores the ends of episodes: what follows one is the next one's start.
        value = self.bonus_critic(torch.cat([seen, reached[-1:]])).squeeze(-1)
        self.bonus_advantage = endless_advantage(bonus, value, settings.bonus_gamma, settings.gae_lambda)
        target = value[:-1] + self.bonus_advantage

        samples = seen.flatten(0, 2), reached.flatten(0, 2), target.flatten()
        for _ in range(settings.epochs):
            for indices in self.random.minibatches(target.numel(), settings.batch_size or target.numel()):
                self.bonus_step(*(each[indices] for each in samples))
        return super().update(rollout) | {"train/bonus": bonus.mean()}

    def compute_advantages(self, rollout, reward):
        """Â = 2Â_task + Â_bonus. PPO's own critic still learns the task's return alone."""
        samples = super().compute_advantages(rollout, reward)
        advantage = self.settings.task_coef * samples.advantage + self.settings.bonus_coef * self.bonus_advantage
        return samples._replace(advantage=advantage)

    def bonus_loss(self, seen, reached, target):
        distillation = self.prediction_error(reached).mean()
        value_loss = ((self.bonus_critic(seen).squeeze(-1) - target) ** 2).mean()
        loss = distillation + self.settings.value_coef * value_loss
        return loss, {"loss/distillation": distillation, "loss/bonus_critic": value_loss}

    def whiten(self, observation):
        moments = self.feature_moments
        return ((self.encoder(observation) - moments.mean) / moments.std()).clamp(-5, 5)

    def prediction_error(self, features):
        """‖f̂(s′) − f(s′)‖², as a mean over the outputs."""
        return ((self.predictor(features) - self.target(features)) ** 2).mean(-1)

    def discounted_sums(self, error):
        """G ← e + γG, from step to step and from rollout to rollout. Their spread scales the bonus."""
        sums = []
        for each in error:
            self.running_sum = each + self.settings.bonus_gamma * self.running_sum
            sums.append(self.running_sum)
        return torch.stack(sums)


def endless_advantage(reward, value, gamma, lambda_):
    """GAE with no terminations. `value` has one step more than `reward`."""
    advantage = reward + gamma * value[1:] - value[:-1]
    for step in reversed(range(len(reward) - 1)):
        advantage[step] += gamma * lambda_ * advantage[step + 1]
    return advantage


def mlp(*sizes):
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class RunningMoments(nn.Module):
    """Of every vector that it has seen."""

    def __init__(self, size):
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.count = 0

    def update(self, values):
        values = values.reshape(-1, len(self.mean))
        self.count += len(values)
        share = len(values) / self.count
        shift = values.mean(0) - self.mean
        self.variance.lerp_(values.var(0, correction=0), share).add_(share * (1 - share) * shift**2)
        self.mean.add_(share * shift)

    def std(self):
        return (self.variance + 1e-8).sqrt()
