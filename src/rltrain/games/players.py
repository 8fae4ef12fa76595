"""The players that can take a seat: the learner, its snapshots, other runs, scripts and the random policy."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rltrain.algorithms.base import Algorithm
from rltrain.collection.teachers import Teacher
from rltrain.config.settings import RunSettings
from rltrain.envs.scripts.script import Script
from rltrain.errors import InputError
from rltrain.learner.build import build_algorithm
from rltrain.maths.trees import Tensors
from rltrain.policies.named import NamedPolicy
from rltrain.runtime.randomness import Random
from rltrain.runtime.ranks import Ranks
from rltrain.spaces.agents import Spaces
from rltrain.spaces.observations import ObservationPart
from rltrain.state.encoding import digest
from rltrain.system.global_random import global_randomness


class Player:
    """Acts for a batch of seats. Observations, actions and hidden states are [seats, 1 agent, ...]."""

    script: int | None = None  # a scripted player's index among the envs' scripts. It moves beside its env
    checksum = ""  # of another run's weights, which a resume compares

    def initial_state(self, seats: int) -> Tensors:
        return {}

    def act(self, observation: Tensors, state: Tensors, random: Random) -> tuple[Tensor, Tensor, Tensors]:
        """Return the action as an algorithm stores it, the action to send the env, and the next hidden state."""
        raise NotImplementedError


class RandomPlayer(Player):
    def __init__(self, spaces: Spaces) -> None:
        self.policy = Teacher(spaces)

    def act(self, observation: Tensors, state: Tensors, random: Random) -> tuple[Tensor, Tensor, Tensors]:
        action = self.policy.advise(observation, random)
        return action, action, state


class ScriptedPlayer(Player):
    def __init__(self, script: int) -> None:
        self.script = script


class NetworkPlayer(Player):
    def __init__(self, algorithm: Algorithm, deterministic: bool = False) -> None:
        self.algorithm = algorithm
        self.deterministic = deterministic

    def initial_state(self, seats: int) -> Tensors:
        return self.algorithm.initial_state(seats)

    def act(self, observation: Tensors, state: Tensors, random: Random) -> tuple[Tensor, Tensor, Tensors]:
        seats = len(next(iter(observation.values())))
        noise = None if self.deterministic else self.algorithm.noise(random, 1, seats)[0]
        return self._act(observation, state, noise)

    def _act(self, observation: Tensors, state: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensor, Tensors]:
        action, state = self.algorithm.act(observation, state, noise)
        return action, self.algorithm.env_action(action), state


class LearningPlayer(NetworkPlayer):
    """The learner in training. Each batch size needs its own graph, so only a step that is all its own is compiled."""

    def __init__(self, algorithm: Algorithm, moves_per_step: int) -> None:
        super().__init__(algorithm)
        self.moves_per_step = moves_per_step
        self.compiled = algorithm.context.compiler(self._act, f"{type(algorithm).__name__}.act")
        self.noises: list[Tensor] = []  # for its next compiled steps

    def begin_rollout(self) -> None:
        """Drop any noise that is left over, since a checkpoint does not hold it."""
        self.noises = []

    def act(self, observation: Tensors, state: Tensors, random: Random) -> tuple[Tensor, Tensor, Tensors]:
        if len(next(iter(observation.values()))) != self.moves_per_step:
            return super().act(observation, state, random)
        if not self.noises:
            self.noises = list(self.algorithm.noise(random, self.algorithm.noise_steps, self.moves_per_step))[::-1]
        return self.compiled(observation, state, self.noises.pop())


class Snapshot(NetworkPlayer):
    """An earlier version of the learner. It has its own weights and its own normaliser."""

    def __init__(self, settings: RunSettings, learner: Algorithm, deterministic: bool = False) -> None:
        with global_randomness(0):  # a user's network may draw from the global generators as it is built
            algorithm = build_algorithm(settings, learner.spaces, learner.context.device, Ranks(), training=False)
        super().__init__(algorithm.requires_grad_(False), deterministic)
        self.total_steps = settings.total_steps

    def load(self, weights: Tensors, steps: int) -> None:
        self.algorithm.load_state_dict(weights)
        self.algorithm.advance(steps, self.total_steps)  # it explores as it did at that step


def weights_of(algorithm: Algorithm) -> Tensors:
    return {name: tensor.to("cpu", copy=True) for name, tensor in algorithm.state_dict().items()}


class TrainedPlayer(NetworkPlayer):
    """Another run's policy. It may read as a grid what these `spaces` read as a vector, or the other way round."""

    def __init__(self, algorithm: Algorithm, deterministic: bool, spaces: Spaces) -> None:
        super().__init__(algorithm, deterministic)
        self.checksum = digest(dict(algorithm.state_dict()))
        self.parts = list(zip(spaces.observations[0], algorithm.spaces.observations[0]))

    def act(self, observation: Tensors, state: Tensors, random: Random) -> tuple[Tensor, Tensor, Tensors]:
        seats = len(next(iter(observation.values())))
        observation = observation | {
            own.field: _as_part(observation[given.field], given, own) for given, own in self.parts
        }
        fields = {
            # A field that only its critic read may be absent here.
            name: observation[name] if name in observation else torch.zeros(seats, 1, *shape, device=random.device)
            for name, (shape, _) in self.algorithm.spaces.fields.items()
        }
        return super().act(fields, state, random)


def _as_part(field: Tensor, given: ObservationPart, wanted: ObservationPart) -> Tensor:
    """Rearrange a field that holds the part `given`, so that it holds the same array as the part `wanted`."""
    if given.kind == wanted.kind:
        return field
    shape = given.space.shape
    axes = given.axes if given.is_spatial else range(len(shape))
    raw = field.reshape(-1, *(shape[axis] for axis in axes)).permute(0, *(np.argsort(axes) + 1).tolist())
    arranged = raw.permute(0, *(axis + 1 for axis in wanted.axes)) if wanted.is_spatial else raw
    return arranged.reshape(-1, 1, *wanted.shape).to(torch.uint8 if wanted.dtype == np.uint8 else torch.float32)


def player_for(policy: NamedPolicy, settings: RunSettings, spaces: Spaces, scripts: tuple[Script, ...]) -> Player:
    """Return the player of a `POLICY`, for the game that `settings` name. Its envs were built with these `scripts`."""
    if policy.script:
        return ScriptedPlayer([script.target for script in scripts].index(policy.script.target))
    if not (trained := policy.trained):
        return RandomPlayer(spaces)
    own = trained.algorithm.spaces
    as_it_reads = replace(spaces, kinds=own.kinds, picks=own.picks) if own.layout == "single" else spaces
    if misfit := as_it_reads.misfit(own):
        raise InputError(f"{policy.text} does not fit this game: {misfit}.")
    if not policy.has_wrappers_of(settings):
        raise InputError(f"{policy.text} was trained within other wrappers, and all players share one game.")
    return TrainedPlayer(trained.algorithm, trained.deterministic, spaces)
