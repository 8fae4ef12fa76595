"""Turns one episode of a Minari dataset into a rollout.

A PettingZoo env's spaces are Dicts keyed by agent. For a team, `infos["alive"]` [steps + 1, agents] says which agents
were present, and `infos["agent_truncated"]` says which were truncated.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rltrain.data.rollout import Rollout
from rltrain.errors import InputError
from rltrain.maths.trees import take
from rltrain.runtime.transfers import to_device
from rltrain.spaces.actions import ActionPart, ContinuousPart
from rltrain.spaces.agents import Spaces
from rltrain.spaces.nested import pick
from rltrain.spaces.observations import MASK_KEY, Arrays, ObservationPart

ALIVE = "alive"
TRUNCATED = "agent_truncated"


def agent_part(spaces: Spaces, value: Any, agent: int) -> Any:
    if spaces.layout == "single":
        return value
    return value[str(spaces.agents[agent])] if spaces.layout == "named" else value[agent]


def at_step(value: Any, step: int) -> Any:
    if isinstance(value, dict):
        return {key: at_step(part, step) for key, part in value.items()}
    return tuple(at_step(part, step) for part in value) if isinstance(value, tuple) else value[step]


def as_rollout(
    episode: Any, spaces: Spaces, with_actions: bool, device: torch.device, info_keys: Sequence[str] = ()
) -> Rollout:
    """Convert an episode. A dataset holds one reward for the whole team, and every agent gets that reward."""
    shape = (len(episode.rewards), spaces.num_agents)
    fields = _observations(episode, spaces)
    is_present = fields["alive"][:-1] if "alive" in fields else np.ones(shape, bool)
    action: np.ndarray = np.zeros((*shape, spaces.action_size), spaces.action_field.dtype)
    for agent, codec in enumerate(spaces.actions if with_actions else []):
        agent_actions = agent_part(spaces, episode.actions, agent)
        for part, slot in zip(codec.parts, codec.slots):
            values = np.reshape(pick(agent_actions, part.path), (shape[0], part.size))
            steps = np.flatnonzero(is_present[:, agent])
            action[steps, agent, slot.columns.start : slot.columns.start + part.size] = _encode_actions(
                part, values[steps]
            )
        if spaces.masked:
            _read_masks(episode, spaces, agent, action[:, agent], is_present[:, agent], fields)
    truncated = np.repeat(episode.truncations, shape[1]).reshape(shape).astype(bool)
    terminated = np.repeat(episode.terminations, shape[1]).reshape(shape).astype(bool)
    if "alive" in fields:
        infos = episode.infos or {}
        agent_truncated = np.asarray(infos[TRUNCATED][1:], bool) if TRUNCATED in infos else truncated & ~terminated
        terminated = (terminated | ~fields["alive"][1:]) & ~agent_truncated
        truncated |= agent_truncated
    arrays = {
        "action": action,
        "reward": np.repeat(episode.rewards, shape[1]).reshape(shape).astype(np.float32),
        "terminated": terminated,
        "truncated": truncated,
    }
    info = {key: _info_column(key, episode, spaces) for key in info_keys}
    one_env = (slice(None), None)
    observations = take(to_device(fields, device), one_env)
    no_indices = torch.zeros(0, dtype=torch.int64)
    return Rollout(
        observation=take(observations, slice(-1)),
        next_observation=take(observations, slice(1, None)),
        info=take(to_device(info, device), one_env) if info else {},
        state={},
        bootstrap_indices=(no_indices, no_indices),
        states=(),
        **take(to_device(arrays, device), one_env),
    )


def _encode_actions(part: ActionPart, values: np.ndarray) -> np.ndarray:
    """Encode the actions `values` [steps, size] as the env executed them, so a Box is clipped to its bounds."""
    if isinstance(part, ContinuousPart):
        values = np.clip(values, part.low, part.high)
        is_valid = np.isfinite(values)
    else:
        is_valid = (part.start <= values) & (values < part.start + part.choices)
    if not is_valid.all():
        raise InputError(f"its action {values[~is_valid][0]} is not one of {part.space}. Fix or drop that episode.")
    return part.encode_flat(values) if isinstance(part, ContinuousPart) else values - part.start


def _observations(episode: Any, spaces: Spaces) -> Arrays:
    """Return the episode's observation fields, each [steps + 1, agents, ...]."""
    count = len(episode.rewards) + 1
    out = spaces.blank(count)
    for agent, parts in enumerate(spaces.observations):
        if spaces.extra_key:
            extra = _extra(episode, spaces, agent).reshape(count, -1)
            out["extra"][:, agent, : extra.shape[1]] = extra
            continue
        observations = agent_part(spaces, episode.observations, agent)
        parts = [part for part in parts if not _copy_at_once(part, observations, out[part.field][:, agent])]
        for step in range(count if parts else 0):
            observation = at_step(observations, step)
            for part in parts:
                part.write(observation, out[part.field], step, agent)
    if "alive" in out:
        out["alive"][:] = (episode.infos or {}).get(ALIVE, True)
    return out


def _copy_at_once(part: ObservationPart, observations: Any, target: np.ndarray) -> bool:
    """Copy all of an episode's vectors into `target` [steps + 1, width]. Return False if each step needs checking."""
    try:
        values = pick(observations, part.path)
    except (KeyError, IndexError, TypeError):
        return False
    if part.kind != "vector" or not isinstance(values, np.ndarray):
        return False
    is_exact = values.dtype == part.space.dtype or values.dtype.kind == part.space.dtype.kind == "f"
    if fits := is_exact and values.shape == (len(target), *part.space.shape):
        target[:, : part.shape[0]] = values.reshape(len(target), -1)
    return fits


def _entry(key: str, episode: Any, spaces: Spaces, agent: int) -> Any:
    """Find one agent's entry in the observations or infos. A team's infos nest as [agent][key] or [key][agent]."""
    observations = agent_part(spaces, episode.observations, agent)
    infos = episode.infos or {}
    if isinstance(observations, dict) and key in observations:
        return observations[key]
    if spaces.layout == "single":
        return infos.get(key)
    name = str(spaces.agents[agent])
    if key not in infos:
        return infos.get(name, {}).get(key)
    if isinstance(entry := infos[key], dict):
        return entry.get(name)
    return entry[:, agent] if np.shape(entry)[1:2] == (spaces.num_agents,) else entry


def _info_column(key: str, episode: Any, spaces: Spaces) -> np.ndarray:
    """Return the number that each step gave under `key`, as [steps, agents]. One for the reset is left out."""
    steps = len(episode.rewards)
    entries = [_entry(key, episode, spaces, agent) for agent in range(spaces.num_agents)]
    if any(entry is None or np.size(entry) not in (steps, steps + 1) for entry in entries):
        raise InputError(f"its infos do not have a number {key!r} for each step, and this run needs that. Add it.")
    return np.stack([np.ravel(entry)[-steps:] for entry in entries], axis=1).astype(np.float32)


def _extra(episode: Any, spaces: Spaces, agent: int) -> np.ndarray:
    key = str(spaces.extra_key)
    if (extra := _entry(key, episode, spaces, agent)) is None:
        raise InputError(f"it has no {key!r} in its observations or infos.")
    size = np.size(extra[0])
    if size > spaces.extra_size or (spaces.num_agents == 1 and size < spaces.extra_size):
        raise InputError(f"{key!r} has {size} values there, but {spaces.extra_size} in the env.")
    return np.asarray(extra)


def _read_masks(
    episode: Any, spaces: Spaces, agent: int, action: np.ndarray, is_present: np.ndarray, out: Arrays
) -> None:
    """Write one agent's masks into `out`. Its `action` is [steps, size], and `is_present` is [steps]."""
    whole = _entry(MASK_KEY, episode, spaces, agent)
    count = len(action) + 1
    for part, slot in spaces.actions[agent].discrete_parts():
        masks = whole
        for key in part.path:  # Minari's infos have only strings for keys
            masks = masks.get(str(key)) if isinstance(masks, dict) else None if masks is None else masks[key]
        if masks is None:
            continue
        flat = np.concatenate(masks, axis=1) if isinstance(masks, tuple) else np.reshape(masks, (len(masks), -1))
        if flat.shape not in ((count, part.choices.sum()), (count - 1, part.choices.sum())):
            raise InputError(
                f"its {MASK_KEY} has the shape {flat.shape}, but needs {(count, int(part.choices.sum()))}."
            )
        chosen = action[:, slot.columns][:, : part.size, None].astype(np.int64)
        # If one mask is missing, each was stored with the step's result or with its action. Try both alignments.
        for first in (0,) if len(flat) == count else (1, 0):
            allowed = np.repeat(slot.usable[None, agent], count, axis=0)
            for choice, options in enumerate(np.split(flat != 0, np.cumsum(part.choices)[:-1], axis=1)):
                # A final observation often allows no action, which counts as having no mask.
                allows_nothing = ~options.any(1, keepdims=True)
                allowed[first : first + len(flat), choice, : options.shape[1]] = options | allows_nothing
            is_forbidden = is_present & ~np.take_along_axis(allowed[:-1, : part.size], chosen, 2).all((1, 2))
            if not is_forbidden.any():
                break
        else:
            raise InputError(
                f"its {MASK_KEY} forbids the action of step {is_forbidden.argmax()}. "
                "Each mask must go with the observation that the action was chosen on."
            )
        out[slot.mask_field][:, agent] = allowed
