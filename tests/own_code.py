"""Algorithms and callbacks as users write them, right and wrong. Tests name them as own_code:Class."""

import time
from collections import deque

import numpy as np
import torch
from simulators import Saved
from stateful_envs import Tilted
from torch import nn

import rltrain
from rltrain.algorithms import PPO, OffPolicy, OffPolicySettings, PPOSettings


class AuxSettings(PPOSettings):
    aux_coef: float = 0.1


class Aux(PPO):
    """Predicts the action from the actor's features, with a head that PPO's optimiser trains."""

    settings: AuxSettings

    def build_networks(self):
        networks = super().build_networks()
        self.guess = nn.Linear(self.feature_size, 1)
        return [*networks, self.guess]

    def loss(self, *arguments):
        loss, logs = super().loss(*arguments)
        batch, prediction = self.evaluate_minibatch(*arguments)
        extra = self.mean((self.guess(prediction.features) - batch.action).square().sum(-1), batch)
        return loss + self.settings.aux_coef * extra, logs | {"loss/aux": extra}


class Average:
    def __init__(self):
        self.value = 0.0


class Hoarder(Aux):
    """Keeps state in every way that needs no extra code, and all of it reaches the weights."""

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.model = nn.Linear(1, 1)
        self.adam = torch.optim.Adam(self.model.parameters(), 0.1)
        self.updates = 0
        self.trace = torch.zeros(())
        self.recent = deque(maxlen=3)
        self.generator = np.random.default_rng(0)
        self.average = Average()

    def learning_reward(self, rollout):
        self.updates += 1
        self.trace = 0.5 * self.trace + rollout.action.float().mean()
        self.recent.append(self.generator.random())
        self.average.value += 0.1
        self.late = getattr(self, "late", 0) + 0.1
        with torch.enable_grad():
            self.adam.zero_grad()
            (self.model(self.trace[None]) - 1).square().sum().backward()
            self.adam.step()
        bonus = self.updates + self.trace + sum(self.recent) + self.average.value + self.late + self.model.bias
        return rollout.reward + bonus * rollout.action[..., 0]


class Warms(PPO):
    """Compiling would freeze `updates`."""

    updates = 0

    def update(self, rollout):
        self.updates += 1
        return super().update(rollout)

    def loss(self, *arguments):
        loss, logs = super().loss(*arguments)
        return loss + self.updates * logs["train/entropy"], logs


VISITS = torch.zeros(())


class KeepsAGlobal(PPO):
    def learning_reward(self, rollout):
        return rollout.reward + VISITS.add_(1) * rollout.action[..., 0]


class ReadsTheClock(PPO):
    def learning_reward(self, rollout):
        return rollout.reward + time.time() % 1 * rollout.action[..., 0]


class Forgets(PPO):
    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.idle = nn.Linear(1, 1)


class Loose(PPO):
    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.optimize([torch.zeros(1, requires_grad=True)])


class Misplaced(PPO):
    def critic_loss(self, *arguments):
        raise AssertionError


class Breaks(PPO):
    def loss(self, *arguments):
        return self.nothing


class PlainQSettings(OffPolicySettings):
    takes_discrete = True


class PlainQ(OffPolicy):
    settings: PlainQSettings

    def __init__(self, settings, context):
        super().__init__(settings, context)
        encoder = self.build_encoder()
        self.q = nn.Sequential(encoder, nn.Linear(encoder.size, self.spaces.action_shape[-1]))
        self.target = self.target_of(self.q)
        self.step = self.gradient_step(self.loss, self.optimize(self.q.parameters()))

    def noise(self, random, steps, num_envs):
        return random.normal(steps, num_envs, 1, self.spaces.action_shape[-1])

    def act(self, observation, state, noise):
        return (self.q(observation) + (0 if noise is None else noise)).argmax(-1, keepdim=True), state

    def learn(self, batch, number):
        error = self.step(batch)["error"]
        self.update_targets()
        return error

    def loss(self, batch):
        target = batch.reward + batch.discount * self.target(batch.next_observation).amax(-1)
        error = self.q(batch.observation).gather(-1, batch.action).squeeze(-1) - target
        return error.square().mean(), {"error": error.abs()}


class TiltedBatch(Saved):
    tilt = 0.0
    add_tilt = Tilted.add_tilt

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + self.tilt * action, *rest


class Tilts(rltrain.Callback):
    def __init__(self, amount=0.25):
        self.amount = amount

    def on_start(self, run):
        self.rollouts = 0
        run.envs.call("add_tilt", 1.0)

    def on_rollout(self, run, rollout):
        self.rollouts += 1
        answers = run.envs.call("add_tilt", self.amount, times=self.rollouts)
        run.log("mine/tilt", answers[-1])
        run.log("mine/answers", len(answers))


class Heats(rltrain.Callback):
    def on_rollout(self, run, rollout):
        run.algorithm.entropy_coef.add_(0.1)


class Switches(PPO):
    """Its loss changes once, at the start of the third update."""

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.weight = 1.0

    def update(self, rollout):
        self.weight = 1.0 if self.steps < 32 else 0.5
        return super().update(rollout)

    def loss(self, *arguments):
        loss, logs = super().loss(*arguments)
        return loss * self.weight, logs


class Anchored(PPO):
    """It replaces a tensor that its loss reads, at the start of every other update."""

    def update(self, rollout):
        if self.steps % 32 == 0:
            self.anchor = next(self.network.head.parameters()).detach().clone()
        return super().update(rollout)

    def loss(self, *arguments):
        loss, logs = super().loss(*arguments)
        return loss + ((next(self.network.head.parameters()) - self.anchor) ** 2).sum(), logs


class OwnReward(PPO):
    def learning_reward(self, rollout):
        return rollout.reward
