"""A trained policy, opened from a run folder without its env."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from rltrain.algorithms.base import Algorithm
from rltrain.config.settings import RunSettings
from rltrain.config.stored import with_true_keys
from rltrain.engine.devices import choose_device, to_device
from rltrain.engine.randomness import Random
from rltrain.engine.ranks import Ranks
from rltrain.errors import InputError
from rltrain.maths.trees import zero_where
from rltrain.runs.checkpoints import Checkpoints
from rltrain.runs.folder import RunFolder
from rltrain.seeding import derive_seed
from rltrain.spaces.serialization import spaces_from_json
from rltrain.training.learner import build_algorithm


@dataclass(frozen=True)
class Trained:
    algorithm: Algorithm
    settings: RunSettings
    steps: int


def open_trained(run: str | Path, at: str | int, device: str, trust: bool) -> Trained:
    folder = RunFolder.existing(run)
    tree = Checkpoints(folder.checkpoints).read(at)
    settings = with_true_keys(RunSettings.parse(tree["config"]), folder)
    if settings.network.is_custom and not trust:
        raise InputError(
            f"this run's network is {settings.network.encoder}, and opening it would import and run that code. "
            "If you trust it, pass trust=true."
        )
    algorithm = build_algorithm(settings, spaces_from_json(tree["spaces"]), choose_device(device), Ranks(), False)
    algorithm.load_state_dict(tree["weights"])
    algorithm.advance(tree["steps"], settings.total_steps)  # sampled actions explore as they did at that step
    return Trained(algorithm.requires_grad_(False), settings, tree["steps"])


class Policy:
    """Raw observations in, env-ready actions out, for one env."""

    def __init__(self, trained: Trained) -> None:
        self._algorithm = trained.algorithm
        self._spaces = trained.algorithm.spaces
        self._random = Random(derive_seed(trained.settings.seed, "policy"), trained.algorithm.context.device)
        self.reset()

    def reset(self) -> None:
        """Forget the past. Call it at each episode's start."""
        self._state = self._algorithm.initial_state(1)

    def act(self, observation: Any, info: Any = None, *, deterministic: bool = True) -> Any:
        """The action for an observation as the wrapped env gives it. `info` is needed if the action mask is there.

        Keys that only the critic reads may be left out.
        For a PettingZoo env, all three are dicts by agent, and hold the agents that are present.
        """
        algorithm = self._algorithm
        spaces = self._spaces
        observations = spaces.split(observation)
        batch = spaces.blank(1)
        spaces.write(observations, spaces.split_info(info or {}), batch, 0, algorithm.context.networks.actor_keys)
        noise = None if deterministic else algorithm.noise(self._random, 1, 1)[0]
        with torch.no_grad():
            fields = to_device(batch, self._random.device)
            action, state = algorithm.act(fields, self._state, noise)
            # As in training, an agent that joins starts with no memory.
            self._state = zero_where(~fields["alive"], state) if "alive" in fields else state
            rows = algorithm.env_action(action)[0].numpy(force=True)
        parts = zip(observations, spaces.actions, rows)
        return spaces.join([None if seen is None else codec.decode(row) for seen, codec, row in parts])
