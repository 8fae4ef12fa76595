"""The part of an agent that acts. Collecting rollouts and evaluating need nothing more of it."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rltrain.envs.batched.vector import BatchedEnvs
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


class StandIn:
    """Stands in for a scripted policy that acts inside each env's adapter. The envs ignore its action."""

    acting_device = torch.device("cpu")
    noise_steps = 1

    def __init__(self, spaces: Spaces) -> None:
        self.spaces = spaces

    def initial_state(self, num_envs: int) -> Tensors:
        return {}

    def noise(self, random: Random, steps: int, num_envs: int) -> Tensor:
        return torch.empty(steps, 0)

    def act(self, observation: Tensors, state: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        shape, dtype = self.spaces.action_field
        return torch.from_numpy(np.zeros((*next(iter(observation.values())).shape[:2], *shape), dtype)), state

    def env_action(self, action: Tensor) -> Tensor:
        return action


class BatchScriptActor(StandIn):
    """Takes the actions of the scripted policy that a simulator's envs hold."""

    def __init__(self, envs: BatchedEnvs) -> None:
        super().__init__(envs.spaces)
        self.envs = envs

    def act(self, observation: Tensors, state: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        return self.envs.scripted_action(), state


class RandomActor(StandIn):
    """Chooses uniformly among the legal actions. It has random streams of its own, and so takes no noise."""

    def __init__(self, spaces: Spaces, seed: int) -> None:
        super().__init__(spaces)
        self.seed = seed
        self.generator = np.random.default_rng(seed)
        self.by_env: dict[int, np.random.Generator] = {}

    def begin_episode(self, env: int, number: int) -> None:
        """Give an evaluation episode its own stream, so that its actions do not depend on the number of envs."""
        self.by_env[env] = np.random.default_rng([self.seed, number])

    def _draw(self, shape: tuple[int, ...]) -> np.ndarray:
        numbers = self.generator.uniform(-1, 1, shape)
        for env, generator in self.by_env.items():
            numbers[env] = generator.uniform(-1, 1, shape[1:])
        return numbers

    def act(self, observation: Tensors, state: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        arrays = {name: field.numpy() for name, field in observation.items()}
        return torch.from_numpy(self.spaces.allowed_action(arrays, self._draw)), state
