"""Works out an env's `Spaces`, from its declared spaces, its first observations and the run's settings."""

import logging
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.envs.adapters.base import Adapter
from rltrain.envs.building.construction import build_env
from rltrain.envs.building.constructors import INDEX, hides_index
from rltrain.envs.building.entities import Play, with_padded_sets, with_tables_as_sets
from rltrain.envs.factory import EnvFactory
from rltrain.envs.wrappers.layers import layers
from rltrain.envs.wrappers.normalizers import normalizer_faults
from rltrain.errors import InputError, RunError
from rltrain.spaces.actions import with_bound
from rltrain.spaces.agents import Spaces, find_entry
from rltrain.spaces.kinds import check_keys, choose_kinds, without_keys
from rltrain.spaces.nested import describe_space
from rltrain.spaces.observations import MASK_KEY, Arrays
from rltrain.system.programs import programs_end_at_exit
from rltrain.system.tracebacks import describe_error

log = logging.getLogger("rltrain")

MOST_RESETS = 100


def probe_spaces(factory: EnvFactory) -> Spaces:
    with closing((probe := build_env(factory)).env):
        return describe_env(factory, probe)


@programs_end_at_exit()
def describe_env(factory: EnvFactory, adapter: Adapter) -> Spaces:
    """Reset the env and return its spaces, including what only an observation shows, such as action masks."""
    check_normalizers(factory, adapter.env)
    _warn_of_hidden_index(factory, adapter.env)
    spaces = adapter.spaces = replace(adapter.spaces, extra_key=factory.extra_key)
    try:
        for seed in range(MOST_RESETS):  # a game may be over before anyone has moved
            observations, infos = adapter.reset(seed)
            if not spaces.takes_turns or any(observation is not None for observation in observations):
                break
        else:
            raise InputError(
                f"nobody is to move after {factory.id} is reset. Set `agents` and `agent_selection` there."
            )
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise RunError(f"resetting {factory.id} raised{describe_error(error)}") from error
    try:
        state_size = adapter.state().size if factory.needs_state or factory.wants_state else 0
    except (AttributeError, NotImplementedError, TypeError) as error:
        if factory.needs_state:
            message = f"{factory.id} has no state() for the critic to read. Use algo.critic=transformer."
            raise InputError(message) from error
        state_size = 0
    spaces = replace(spaces, state_size=state_size)
    spaces = apply_settings(factory, spaces, observations, infos, partial(_play_randomly, adapter))
    return _as_game(factory, spaces) if spaces.takes_turns or factory.has_opponents else spaces


def _as_game(factory: EnvFactory, spaces: Spaces) -> Spaces:
    if spaces.num_agents == 1:
        remedy = "Write it as a Gymnasium env." if spaces.takes_turns else "Leave out env.opponents."
        raise InputError(f"{factory.id} has one agent, and a game needs two or more. {remedy}")
    for side, by_seat in (("observation", spaces.observation_spaces), ("action", spaces.action_spaces)):
        if other := next((seat for seat, space in enumerate(by_seat) if space != by_seat[0]), None):
            raise InputError(
                f"one network plays every seat of a game, but the {side} space is {describe_space(by_seat[0])} for "
                f"{spaces.agents[0]} and {describe_space(by_seat[other])} for {spaces.agents[other]}. "
                "Pad them to one space in a wrapper, and let the observation say which seat it is."
            )
    return spaces.as_game()


def _warn_of_hidden_index(factory: EnvFactory, env: Any) -> None:
    *_, inner = layers(env)
    if INDEX not in factory.kwargs and not factory.evaluating and hides_index(factory.entry_point(), type(inner)):
        message = "%s takes env_index, but gets none, because %s does not name that argument. Add it there."
        log.warning(message, type(inner).__name__, factory.id)


def check_normalizers(factory: EnvFactory, env: Any) -> None:
    """Refuse an env that has one of Gymnasium's running normalisers. A stored run must still open, so it only warns."""
    if faults := normalizer_faults(env):
        if not factory.stored_spaces:
            raise InputError(faults)
        log.warning("%s", faults)


def apply_settings(
    factory: EnvFactory, spaces: Spaces, observations: list[Any], infos: list[Any], play: Play | None
) -> Spaces:
    """Apply the settings to an env's own spaces, given each agent's first observation and info."""
    present = [pair for pair in zip(observations, infos) if pair[0] is not None]
    has_discrete_actions = not all(slot.continuous for slot in spaces.action_slots)
    masked = has_discrete_actions and any(find_entry(MASK_KEY, *pair) is not None for pair in present)
    extras = [find_entry(factory.extra_key, *pair) for pair in present] if factory.extra_key else []
    if any(extra is None for extra in extras):
        raise InputError(f"{factory.id} has no {factory.extra_key!r} in its observation, or in its info at reset.")
    check_keys("env.ignore_keys", factory.ignore_keys, spaces.observation_spaces)
    observation_spaces = tuple(without_keys(space, factory.ignore_keys) for space in spaces.observation_spaces)
    spaces = replace(
        spaces,
        observation_spaces=observation_spaces,
        scales_one_sided=(factory.stored_spaces or spaces).scales_one_sided,
        masked=masked,
        action_spaces=_bounded_action_spaces(factory, spaces),
        extra_key=factory.extra_key,
        extra_size=max((np.size(extra) for extra in extras), default=0),
        frame_stack=factory.wrappers.get("frame_stack", {}).get("frames", 1),
        time_limit=factory.time_limit(),
    )
    if not any(spaces.observations):
        raise InputError(f"{factory.id} has an empty observation space.")
    play = None if factory.is_hardware else play
    spaces = with_padded_sets(factory, spaces, observations, play)
    spaces = replace(spaces, kinds=_observation_kinds(factory, spaces, _preview(spaces, observations, infos, play)))
    return with_tables_as_sets(factory, spaces)


def _bounded_action_spaces(factory: EnvFactory, spaces: Spaces) -> tuple[gym.Space, ...]:
    if factory.action_bound is None:
        return spaces.action_spaces
    bounded = tuple(with_bound(space, factory.action_bound) for space in spaces.action_spaces)
    if bounded == spaces.action_spaces:
        raise InputError(f"every action of {factory.id} has its bounds already. Leave out env.action_bound.")
    return bounded


def _observation_kinds(factory: EnvFactory, spaces: Spaces, batches: Iterator[Arrays]) -> tuple[Any, ...]:
    if factory.stored_spaces and factory.stored_spaces.num_agents == spaces.num_agents:
        return factory.stored_spaces.kinds
    if not isinstance(factory.observation_kind, str):
        check_keys("env.observation_kind", factory.observation_kind, spaces.observation_spaces)
    return choose_kinds(spaces, batches, factory.observation_kind, factory.convolves)


def _preview(spaces: Spaces, observations: list[Any], infos: list[Any], play: Play | None) -> Iterator[Arrays]:
    """Yield the first observation, and then those of `play`. The env is stepped only when a batch is requested."""
    with suppress(Exception, SystemExit):  # training will hit the same error, and report it with the env's index
        yield as_batch(spaces, observations, infos)
        if play:
            yield from play(spaces)


def _play_randomly(adapter: Adapter, spaces: Spaces) -> Iterator[Arrays]:
    generator = np.random.default_rng(0)
    batch = as_batch(spaces, *adapter.reset(0))
    while True:
        (action,) = spaces.allowed_action(batch, lambda shape: generator.uniform(-1, 1, shape))
        step = adapter.step([codec.decode(row) for codec, row in zip(spaces.actions, action)])
        batch = as_batch(spaces, *(adapter.reset(None) if step.over else (step.observations, step.infos)))
        yield batch


def as_batch(spaces: Spaces, observations: list[Any], infos: list[Any]) -> Arrays:
    batch = spaces.blank(1)
    spaces.write(observations, infos, batch, 0)
    return batch
