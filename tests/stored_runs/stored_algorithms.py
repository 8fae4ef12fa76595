"""The user's algorithm that a stored run names. What it computes is as frozen as the run."""

import torch

from rltrain.algorithms import PPO, PPOSettings


class ShrinkingSettings(PPOSettings):
    shrink_coef: float = 0.1


class Shrinking(PPO):
    """Has a key of its own, and plain attributes that training changes and that acting reads."""

    settings: ShrinkingSettings

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.updates = 0
        self.gain = torch.ones(())

    def update(self, rollout):
        self.updates += 1
        self.gain.fill_(1 + self.updates)
        return super().update(rollout) | {"train/updates": self.updates}

    def env_action(self, action):
        return super().env_action(action * self.gain)

    def loss(self, *arguments):
        loss, logs = super().loss(*arguments)
        batch, prediction = self.evaluate_minibatch(*arguments)
        size = self.mean(prediction.features.square().mean(-1), batch)
        return loss + self.settings.shrink_coef * size, logs | {"loss/size": size}
