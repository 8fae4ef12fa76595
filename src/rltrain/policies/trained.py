"""A trained policy, opened from a run folder without its env."""

from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.algorithms.base import Algorithm
from rltrain.checkpoint.attributes import Attributes
from rltrain.checkpoint.store import Checkpoints
from rltrain.config.settings import RunSettings
from rltrain.config.stored import with_true_keys
from rltrain.config.trust import actions_to_evaluate, links_out_of
from rltrain.envs.batched.fields import BatchCodec
from rltrain.envs.batched.values import to_tensor
from rltrain.errors import InputError
from rltrain.learner.learner import build_algorithm, load_weights
from rltrain.maths.trees import Tensors, zero_where
from rltrain.progress import Progress
from rltrain.runs.folder import RunFolder
from rltrain.runtime.devices import choose_device
from rltrain.runtime.randomness import Random
from rltrain.runtime.ranks import Ranks
from rltrain.runtime.transfers import to_device
from rltrain.seeding import derive_seed
from rltrain.spaces.nested import pick
from rltrain.spaces.observations import Keys
from rltrain.spaces.serialization import spaces_from_json
from rltrain.system.cudnn import as_in_training
from rltrain.trust.approvals import require_approval, trusting
from rltrain.trust.secret_state import with_secrets


@dataclass(frozen=True)
class Trained:
    algorithm: Algorithm
    settings: RunSettings
    steps: int
    deterministic: bool = True  # whether the run's policy takes greedy actions, and does not sample
    lengths: Progress = field(default_factory=Progress)  # holds only what is known of the length of episodes


def open_trained(run: str | Path, at: str | int, device: str, trust: bool, to_evaluate: bool = False) -> Trained:
    """`to_evaluate` checks its env and wrappers too, and accepts what the user has typed or trusted before."""
    folder = RunFolder.existing(run)
    tree = Checkpoints(folder.checkpoints).read(at)
    settings = with_true_keys(RunSettings.parse(tree["config"]), folder)
    own = [f"algorithm is {settings.algo['kind']}"] * settings.has_own_algorithm
    own += [f"network is {settings.network.encoder}"] * settings.network.is_custom
    if to_evaluate:
        with trusting(trust):
            links = links_out_of(folder.path, ("eval", "eval/*", "videos", "videos/*"))
            require_approval(actions_to_evaluate(settings) + links, run)
    elif own and not trust:
        raise InputError(
            f"this run's {' and its '.join(own)}, and opening it would import and run that code. "
            "If you trust it, add trust=true, or trust=True in Python. Export and load ask this for your own runs too."
        )
    algorithm = build_algorithm(settings, spaces_from_json(tree["spaces"]), choose_device(device), Ranks(), False)
    tree = with_secrets(tree)  # building a user's network has revealed its arguments
    load_weights(algorithm, tree["weights"])
    if (saved := tree.get("attributes")) and (
        lost := Attributes(algorithm, algorithm.context.device).load_to_act(saved)
    ):
        raise InputError(
            f"{lost} changed in training and cannot be restored, so this policy might not act as it did. "
            "Keep such state on self, as tensors or plain values that __init__ sets. init_from takes the weights alone."
        )
    algorithm.advance(tree["steps"], settings.total_steps)  # sampled actions explore as they did at that step
    deterministic = settings.eval.is_deterministic(tree["deterministic"])
    lengths = Progress(step_cap=tree["step_cap"], has_endless_episodes=tree["has_endless_episodes"])
    return Trained(algorithm.requires_grad_(False), settings, tree["steps"], deterministic, lengths)


def _check_finite(fields: Tensors) -> None:
    for name, values in fields.items():
        if values.is_floating_point() and not values.isfinite().all():
            raise InputError(f"{name} holds a NaN or an infinity. A policy needs finite numbers.")


class Policy:
    """Raw observations in, env-ready actions out."""

    def __init__(self, trained: Trained) -> None:
        self._algorithm = trained.algorithm
        self._spaces = trained.algorithm.spaces
        self._device = trained.algorithm.context.device
        self._random = Random(derive_seed(trained.settings.seed, "policy"), self._device)
        self._deterministic = trained.deterministic
        self._state: Tensors | None = None  # until the first call says how many envs there are
        self._codec = cache(partial(BatchCodec, self._spaces))

    def reset(self, done: Any = None) -> None:
        """Forget the past, at an episode's start. With `act_batch`, `done` has a boolean for each env."""
        if done is None or not self._state:
            self._state = None
            return
        rows = to_tensor(done, self._device)
        if rows.shape != (count := next(iter(self._state.values())).shape[:1]):
            raise InputError(f"reset takes a boolean for each of the {count[0]} envs, but got {done!r:.60}.")
        self._state = zero_where(rows.bool(), self._state)

    def act(self, observation: Any, info: Any = None, *, deterministic: bool | None = None) -> Any:
        """The action for an observation as the wrapped env gives it. `info` is needed if the action mask is there.

        By default it acts as the run was scored. `deterministic=True` gives the greedy action, and `False` a sample.
        Keys that only the critic reads may be left out.
        For a PettingZoo env, the observation, the info and the action are dicts by agent,
        and hold the agents that are present.
        """
        return self._act_on_each([observation], [info], deterministic)[0]

    def act_batch(self, observations: Any, info: Any = None, *, deterministic: bool | None = None) -> Any:
        """The actions of many envs at once. Arrays or tensors, or a dict of them, give a batch of the same kind.

        A list of observations, with a list of infos, gives a list of actions, and is the form for several agents.
        """
        if isinstance(observations, list):
            return self._act_on_each(observations, info or [None] * len(observations), deterministic)
        if self._spaces.layout != "single":
            raise InputError("with several agents, act_batch takes a list, with one observation for each env.")
        keys = self._keys_in(observations)
        first = self._first_part(observations, keys)
        codec = self._codec(len(first), first.device if isinstance(first, Tensor) else None)
        fields = to_device(codec.read(observations, info or {}, keys), self._device)
        return codec.action(self._step(fields, deterministic)[:, 0].to(codec.device))

    def value(self, observation: Any, info: Any = None) -> Any:
        """The critic's discounted return from here, for each agent, in the env's units. Call it before `act`."""
        if missing := self._missing_part(observation, self._algorithm.context.networks.critic_keys):
            raise InputError(f"the critic reads {missing}, which this observation lacks.")
        _check_finite(fields := self._read([observation], [info]))
        with torch.no_grad(), as_in_training(self._device):
            value = self._algorithm.state_value(fields, self._state_for(1))
            numbers = (value / self._algorithm.normalize_reward.scale())[0].tolist()
        seen = self._spaces.split(observation)
        return self._spaces.join([None if own is None else number for own, number in zip(seen, numbers)])

    def _act_on_each(self, observations: list[Any], infos: list[Any], deterministic: bool | None) -> list[Any]:
        if not observations or len(infos) != len(observations):
            raise InputError("act_batch takes at least one observation, and as many infos if any.")
        spaces = self._spaces
        rows = self._step(self._read(observations, infos), deterministic).numpy(force=True)
        parts = [zip(spaces.split(observation), spaces.actions, own) for observation, own in zip(observations, rows)]
        return [spaces.join([None if seen is None else codec.decode(row) for seen, codec, row in own]) for own in parts]

    def _read(self, observations: list[Any], infos: list[Any]) -> Tensors:
        spaces = self._spaces
        batch = spaces.blank(len(observations))
        for env, (observation, info) in enumerate(zip(observations, infos)):
            spaces.write(
                spaces.split(observation), spaces.split_info(info or {}), batch, env, self._keys_in(observation)
            )
        return to_device(batch, self._device)

    def _keys_in(self, observation: Any) -> Keys:
        """The actor's, and the critic's too where they are given, since it may have a memory to feed."""
        networks = self._algorithm.context.networks
        if networks.actor_keys is None or self._missing_part(observation, networks.critic_keys):
            return networks.actor_keys
        return None if networks.critic_keys is None else (*networks.actor_keys, *networks.critic_keys)

    def _missing_part(self, observation: Any, keys: Keys) -> str | None:
        for seen, parts in zip(self._spaces.split(observation), self._spaces.parts_among(keys)):
            for part in parts if seen is not None else ():
                try:
                    pick(seen, part.path)
                except (KeyError, IndexError, TypeError):
                    return part.name
        return None

    def _first_part(self, observations: Any, keys: Keys) -> Any:
        if missing := self._missing_part(observations, keys):
            raise InputError(f"the actor reads {missing}, which these observations lack.")
        part = self._spaces.parts_among(keys)[0][0]
        first = pick(observations, part.path)
        if len(np.shape(first)) <= len(part.space.shape):
            raise InputError(f"act_batch takes a first axis of envs, and {part.name} has none. For one env, use act.")
        return first

    def _state_for(self, num_envs: int) -> Tensors:
        if not self._state:
            return self._algorithm.initial_state(num_envs)
        if (before := len(next(iter(self._state.values())))) != num_envs:
            raise InputError(f"this policy remembers {before} envs, and was given {num_envs}. Call reset() first.")
        return self._state

    def _step(self, fields: Tensors, deterministic: bool | None) -> Tensor:
        """What to send the envs: [envs, agents, size]."""
        algorithm = self._algorithm
        _check_finite(fields)
        num_envs = len(next(iter(fields.values())))
        deterministic = self._deterministic if deterministic is None else deterministic
        noise = None if deterministic else algorithm.noise(self._random, 1, num_envs)[0]
        with torch.no_grad(), as_in_training(self._device):
            action, state = algorithm.act(fields, self._state_for(num_envs), noise)
            # As in training, an agent that joins starts with no memory.
            self._state = zero_where(~fields["alive"], state) if "alive" in fields else state
            return algorithm.env_action(action)
