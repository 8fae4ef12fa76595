"""A user's loss term, encoder, symmetry and callback, for the benchmark. Each adds almost no arithmetic of its own."""

from torch import nn

import rltrain
from rltrain.algorithms import PPO


class ExtraLoss(PPO):
    def loss(self, sequences, indices):
        loss, logs = super().loss(sequences, indices)
        extra = 1e-3 * logs["train/entropy"] ** 2
        return loss + extra, logs | {"loss/extra": extra}


class Encoder(nn.Module):
    def __init__(self, shapes):
        super().__init__()

    def forward(self, inputs):
        return inputs["vector"].clamp(-100, 100)


def mirror(observation, action):
    return observation * observation.new_tensor([-1, 1]), 1 - action


class ReadsAlgorithm(rltrain.Callback):
    calls_envs = False

    def on_rollout(self, run, rollout):
        run.log("mine/rate", run.algorithm.lr)
