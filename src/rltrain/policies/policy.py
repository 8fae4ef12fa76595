"""The policy that `rltrain.load` returns."""

import math
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.algorithms.base import Algorithm
from rltrain.envs.batched.fields import BatchCodec
from rltrain.envs.batched.values import row_of, to_tensor
from rltrain.errors import InputError
from rltrain.learner.resizing import resized
from rltrain.maths.trees import Tensors, tree_map, zero_where
from rltrain.policies.action_distribution import action_distribution, in_env_terms
from rltrain.policies.freezing import freeze
from rltrain.policies.trained import Trained
from rltrain.runtime.randomness import Random
from rltrain.runtime.transfers import to_device
from rltrain.seeding import derive_seed
from rltrain.spaces.nested import assemble, pick
from rltrain.spaces.observations import Keys
from rltrain.spaces.resizing import sized_for
from rltrain.system.cudnn import as_in_training


def _check_finite(fields: Tensors) -> None:
    for name, values in fields.items():
        # The sum is the quicker test, but it can also overflow.
        if values.is_floating_point() and not math.isfinite(values.sum().item()) and not values.isfinite().all():
            raise InputError(f"{name} holds a NaN or an infinity. A policy needs finite numbers.")


class Policy:
    """Maps raw observations to actions that the env accepts."""

    def __init__(self, trained: Trained) -> None:
        self._use(trained.algorithm)
        self._device = trained.algorithm.context.device
        self._random = Random(derive_seed(trained.settings.seed, "policy"), self._device)
        self._deterministic = trained.deterministic
        self._state: Tensors | None = None  # until the first call says how many envs there are
        has_users_code = trained.settings.has_own_algorithm or trained.settings.network.is_custom
        # Inference mode is quicker, but a user's code may need gradients in order to act.
        self._without_gradients: Any = (
            torch.no_grad if has_users_code or self._device.type != "cpu" else torch.inference_mode
        )
        if not has_users_code:
            freeze(self._algorithm)

    def _use(self, algorithm: Algorithm) -> None:
        self._algorithm = algorithm
        self._spaces = algorithm.spaces
        self._codec = cache(partial(BatchCodec, self._spaces))

    def _fit_sets(self, observations: list[Any], infos: list[Any]) -> None:
        """Rebuild the networks if these observations have other numbers of entities than the last."""
        spaces = self._spaces
        by_agent = (zip(spaces.split(each), spaces.split_info(info or {})) for each, info in zip(observations, infos))
        present = [pair for pairs in by_agent for pair in pairs if pair[0] is not None]
        if present and (sizes := sized_for(spaces, *zip(*present))) is not spaces:
            self._use(resized(self._algorithm, sizes).requires_grad_(False))

    def reset(self, done: Any = None) -> None:
        """Reset the hidden state at an episode's start. With `act_batch`, `done` has a boolean for each env."""
        if done is None or not self._state:
            self._state = None
            return
        rows = to_tensor(done, self._device)
        if rows.shape != (count := next(iter(self._state.values())).shape[:1]):
            raise InputError(f"reset takes a boolean for each of the {count[0]} envs, but got {done!r:.60}.")
        self._state = zero_where(rows.bool(), self._state)

    def act(self, observation: Any, info: Any = None, *, deterministic: bool | None = None) -> Any:
        """Return the action for an observation as the wrapped env gives it. Pass `info` if it holds the action mask.

        By default it acts as the run was scored. `deterministic=True` gives the greedy action, and `False` a sample.
        Keys that only the critic reads may be left out. For a PettingZoo env, the observation, the info and the action
        are dicts by agent, and hold the agents that are present. A set may have any number of entities.
        In a game, it takes one player's observation. If the players move at once, it also takes a dict by seat.
        """
        if self._is_by_seat(observation):
            infos = [(info or {}).get(seat) for seat in observation]
            return dict(zip(observation, self._act_on_each(list(observation.values()), infos, deterministic)))
        return self._act_on_each([observation], [info], deterministic)[0]

    def _is_by_seat(self, observation: Any) -> bool:
        seats = self._spaces.seats
        return bool(seats and isinstance(observation, dict) and observation and observation.keys() <= set(seats))

    def act_batch(self, observations: Any, info: Any = None, *, deterministic: bool | None = None) -> Any:
        """Return the actions of many envs at once. Arrays or tensors, or a dict of them, give a batch of that kind.

        A list of observations, with a list of infos, gives a list of actions. Use lists for several agents.
        """
        if isinstance(observations, list):
            return self._act_on_each(observations, info or [None] * len(observations), deterministic)
        if self._spaces.layout != "single":
            raise InputError("with several agents, act_batch takes a list, with one observation for each env.")
        self._spaces.refuse_variable_sets("a batch of arrays", "Give act_batch a list of observations.")
        keys = self._keys_in(observations)
        first = self._first_part(observations, keys)
        if self._spaces.sets:
            self._fit_sets([row_of(observations, 0)], [None])
        codec = self._codec(len(first), first.device if isinstance(first, Tensor) else None)
        fields = to_device(codec.read(observations, info or {}, keys), self._device)
        return codec.action(self._step(fields, deterministic)[:, 0].to(codec.device))

    def distribution(self, observation: Any, info: Any = None) -> Any:
        """Return the distribution that `act(deterministic=False)` samples. Call it before `act`.

        A discrete action gives an array of probabilities, laid out as its action mask is. A continuous action gives the
        pair `(mean, std)` of a Gaussian in the env's units, whose draw is then clipped or squashed into the bounds.
        The result is nested by agent and by key, as an action is.
        """
        _check_finite(fields := self._read([observation], [info]))
        spaces = self._spaces
        with self._without_gradients(), as_in_training(self._device):
            distribution = action_distribution(self._algorithm, fields, self._state_for(1))
        if distribution is None:
            raise InputError(
                f"the actions of this {self._algorithm.settings.name} policy have no closed-form distribution."
            )
        by_agent = []
        for agent, (seen, codec) in enumerate(zip(spaces.split(observation), spaces.actions)):
            parts = tree_map(
                lambda tensor: tensor[0].numpy(force=True), tuple(in_env_terms(distribution, spaces, agent))
            )
            by_agent.append(None if seen is None else assemble(codec.space, iter(parts)))
        return tuple(by_agent) if spaces.layout == "stacked" else spaces.join(by_agent)

    def value(self, observation: Any, info: Any = None) -> Any:
        """Return the critic's estimate of each agent's discounted return, in the env's units. Call it before `act`."""
        if missing := self._missing_part(observation, self._algorithm.context.networks.critic_keys):
            raise InputError(f"the critic reads {missing}, which this observation lacks.")
        _check_finite(fields := self._read([observation], [info]))
        with self._without_gradients(), as_in_training(self._device):
            value = self._algorithm.state_value(fields, self._state_for(1))
            numbers = (value / self._algorithm.normalize_reward.scale())[0].tolist()
        present = [part is not None for part in self._spaces.split(observation)]
        return self._spaces.join([number if is_present else None for is_present, number in zip(present, numbers)])

    def _act_on_each(self, observations: list[Any], infos: list[Any], deterministic: bool | None) -> list[Any]:
        if not observations or len(infos) != len(observations):
            raise InputError("act_batch takes at least one observation, and as many infos if any.")
        rows = self._step(self._read(observations, infos), deterministic).numpy(force=True)
        return [self._decode(observation, env_rows) for observation, env_rows in zip(observations, rows)]

    def _decode(self, observation: Any, rows: np.ndarray) -> Any:
        """Convert one env's actions [agents, size] to its own format, leaving out the absent agents."""
        agents = zip(self._spaces.split(observation), self._spaces.actions, rows)
        return self._spaces.join([None if part is None else codec.decode(row) for part, codec, row in agents])

    def _read(self, observations: list[Any], infos: list[Any]) -> Tensors:
        if self._spaces.sets:
            self._fit_sets(observations, infos)
        spaces = self._spaces
        batch = spaces.blank(len(observations))
        for env, (observation, info) in enumerate(zip(observations, infos)):
            keys = self._keys_in(observation)
            spaces.write(spaces.split(observation), spaces.split_info(info or {}), batch, env, keys)
        return to_device(batch, self._device)

    def _keys_in(self, observation: Any) -> Keys:
        """Return the keys to read: the actor's, and the critic's if present, since a recurrent critic needs them."""
        networks = self._algorithm.context.networks
        if networks.actor_keys is None or self._missing_part(observation, networks.critic_keys):
            return networks.actor_keys
        return None if networks.critic_keys is None else (*networks.actor_keys, *networks.critic_keys)

    def _missing_part(self, observation: Any, keys: Keys) -> str | None:
        for agent_observation, parts in zip(self._spaces.split(observation), self._spaces.parts_among(keys)):
            for part in parts if agent_observation is not None else ():
                try:
                    pick(agent_observation, part.path)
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
        """Act, update the hidden state, and return the env's actions as [envs, agents, size]."""
        algorithm = self._algorithm
        _check_finite(fields)
        num_envs = next(iter(fields.values())).shape[0]
        deterministic = self._deterministic if deterministic is None else deterministic
        noise = None if deterministic else algorithm.noise(self._random, 1, num_envs)[0]
        with self._without_gradients(), as_in_training(self._device):
            action, state = algorithm.act(fields, self._state_for(num_envs), noise)
            # As in training, an agent that joins starts with a hidden state of zeros.
            self._state = zero_where(~fields["alive"], state) if "alive" in fields else state
            return algorithm.env_action(action)
