"""The part of an agent that acts. Collecting rollouts and evaluating need nothing more of it."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rltrain.maths.trees import Tensors
from rltrain.runtime.randomness import Random
from rltrain.spaces.agents import Spaces


class Actor(Protocol):
    """Every algorithm is an actor. Observations, actions and states are [envs, agents, ...], on `acting_device`."""

    spaces: Spaces

    @property
    def acting_device(self) -> torch.device: ...

    @property
    def noise_steps(self) -> int:
        """The number of steps that `noise` is to be drawn for at once, outside training."""

    def initial_state(self, num_envs: int) -> Tensors:
        """Return the hidden state at the start of an episode, which is all zeros."""

    def noise(self, random: Random, steps: int, num_envs: int) -> Tensor:
        """Draw all the randomness for `steps` calls of `act`."""

    def act(self, observation: Tensors, state: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        """Return the action and the next hidden state. A `noise` of None asks for the greedy action."""

    def env_action(self, action: Tensor) -> Tensor:
        """Return what to send the env for an action that `act` returned."""


class RandomActor:
    """Chooses uniformly among the legal actions. It has a random stream of its own, and so takes no noise."""

    acting_device = torch.device("cpu")
    noise_steps = 1

    def __init__(self, spaces: Spaces, seed: int) -> None:
        self.spaces = spaces
        self.generator = np.random.default_rng(seed)

    def initial_state(self, num_envs: int) -> Tensors:
        return {}

    def noise(self, random: Random, steps: int, num_envs: int) -> Tensor:
        return torch.empty(steps, 0)

    def act(self, observation: Tensors, state: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        arrays = {name: field.numpy() for name, field in observation.items()}
        action = self.spaces.allowed_action(arrays, lambda shape: self.generator.uniform(-1, 1, shape))
        return torch.from_numpy(action), state

    def env_action(self, action: Tensor) -> Tensor:
        return action
