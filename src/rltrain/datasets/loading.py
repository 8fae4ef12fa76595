"""Reads a Minari dataset into a storage.

A PettingZoo env's are Dict spaces by agent, and `infos["alive"]` [steps + 1, agents] says who was present.
"""

import re
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rltrain.engine.transfers import to_device
from rltrain.errors import InputError, suggest
from rltrain.maths.trees import take
from rltrain.replay.rollout import Rollout
from rltrain.replay.storage import Layout, Storage
from rltrain.spaces.agents import Spaces
from rltrain.spaces.nested import describe_space, leaves
from rltrain.spaces.observations import Arrays
from rltrain.system.imports import import_extra


def whole_space(spaces: Spaces, parts: tuple[gym.Space, ...]) -> gym.Space:
    """The agents' spaces as one, as a dataset holds them."""
    if spaces.layout == "single":
        return parts[0]
    if spaces.layout == "named":
        return gym.spaces.Dict({str(agent): part for agent, part in zip(spaces.agents, parts)})
    return gym.spaces.Tuple(parts)


def _agent_part(spaces: Spaces, value: Any, agent: int) -> Any:
    if spaces.layout == "single":
        return value
    return value[str(spaces.agents[agent])] if spaces.layout == "named" else value[agent]


def at_step(value: Any, step: int) -> Any:
    if isinstance(value, dict):
        return {key: at_step(part, step) for key, part in value.items()}
    return tuple(at_step(part, step) for part in value) if isinstance(value, tuple) else value[step]


def _newest_first(unversioned: Path) -> list[Path]:
    pattern = re.compile(rf"{re.escape(unversioned.name)}-v([0-9]+)")
    versions = {int(match[1]): path for path in unversioned.parent.glob("*") if (match := pattern.fullmatch(path.name))}
    return [versions[number] for number in sorted(versions, reverse=True)]


def _open(name: str) -> Any:
    minari = import_extra("minari", "imitation")
    folders = [Path(name).expanduser(), minari.storage.get_dataset_path() / name]
    folders += _newest_first(folders[1])
    for folder in folders:
        for data in (folder / "data", folder):
            if (data / "metadata.json").is_file():
                return minari.MinariDataset(data)
    hint = suggest(name, local) if (local := minari.list_local_datasets()) else "There are no local datasets."
    raise InputError(f"no Minari dataset at {name}. {hint} `rltrain eval RUN record=NAME` makes one.")


def load_dataset(names: str | list[str], spaces: Spaces, with_actions: bool, device: torch.device) -> Storage:
    """All episodes, one after another, as one env's. With an `extra_key`, that entry stands in for the observation."""
    datasets = [(name, _open(name)) for name in ([names] if isinstance(names, str) else names)]
    for name, dataset in datasets:
        _check_spaces(name, dataset, spaces, with_actions)
        if not dataset.total_episodes:
            raise InputError(f"dataset {name} has no episodes.")
    kept = ("extra", "alive") if spaces.extra_key else spaces.fields
    fields = {field: spaces.fields[field] for field in kept if field in spaces.fields}
    steps = sum(int(dataset.total_steps) for _, dataset in datasets)
    storage = Storage(Layout(spaces, steps, 1, fields, lossless=True), device)
    for name, dataset in datasets:
        for episode in dataset.iterate_episodes():
            storage.add(_as_rollout(name, episode, spaces, with_actions, device))
            storage.end_episodes()
    return storage


def _check_spaces(name: str, dataset: Any, spaces: Spaces, with_actions: bool) -> None:
    wanted = {} if spaces.extra_key else {"observations": (dataset.observation_space, spaces.observation_spaces)}
    if with_actions:
        wanted["actions"] = dataset.action_space, spaces.action_spaces
    for what, (found, parts) in wanted.items():
        theirs = describe_space(found)
        ours = describe_space(whole_space(spaces, parts))
        if theirs != ours:
            raise InputError(
                f"the {what} of dataset {name} are {theirs}, but the env's are {ours}. Use another dataset."
            )
    if with_actions:
        _check_bounds(name, dataset.action_space, spaces)


def _check_bounds(name: str, found: gym.Space, spaces: Spaces) -> None:
    for agent, space in enumerate(spaces.action_spaces):
        for (_, theirs), (_, ours) in zip(leaves(_agent_part(spaces, found, agent)), leaves(space)):
            if isinstance(ours, gym.spaces.Box) and not np.allclose([theirs.low, theirs.high], [ours.low, ours.high]):
                raise InputError(f"the actions of dataset {name} are {theirs}, but the env's are {ours}. Use another.")


def _as_rollout(name: str, episode: Any, spaces: Spaces, with_actions: bool, device: torch.device) -> Rollout:
    """A dataset has one reward and one ending for all agents."""
    length = len(episode.rewards)
    shape = (length, spaces.num_agents)
    action: np.ndarray = np.zeros((*shape, spaces.action_size), spaces.action_field.dtype)
    for agent, codec in enumerate(spaces.actions if with_actions else []):
        taken = _agent_part(spaces, episode.actions, agent)
        for step in range(length):
            codec.encode(at_step(taken, step), action[step, agent])
    arrays = {
        "action": action,
        "reward": np.repeat(episode.rewards, shape[1]).reshape(shape).astype(np.float32),
        "terminated": np.repeat(episode.terminations, shape[1]).reshape(shape).astype(bool),
        "truncated": np.repeat(episode.truncations, shape[1]).reshape(shape).astype(bool),
    }
    one_env = (slice(None), None)
    seen = take(to_device(_observations(name, episode, spaces), device), one_env)
    no_indices = torch.zeros(0, dtype=torch.int64)
    return Rollout(
        observation=take(seen, slice(-1)),
        next_observation=take(seen, slice(1, None)),
        info={},
        state={},
        bootstrap_indices=(no_indices, no_indices),
        states=(),
        **take(to_device(arrays, device), one_env),
    )


def _observations(name: str, episode: Any, spaces: Spaces) -> Arrays:
    """[steps + 1, agents, ...]"""
    count = len(episode.rewards) + 1
    infos = episode.infos or {}
    out = spaces.blank(count)
    for agent, parts in enumerate(spaces.observations):
        seen = _agent_part(spaces, episode.observations, agent)
        if spaces.extra_key:
            extra = _extra(name, seen, infos, spaces, agent).reshape(count, -1)
            out["extra"][:, agent, : extra.shape[1]] = extra
            continue
        for step in range(count):
            observation = at_step(seen, step)
            for part in parts:
                part.write(observation, out[part.field][step, agent])
    if "alive" in out:
        out["alive"][:] = infos.get("alive", True)
    return out


def _extra(name: str, seen: Any, infos: dict[str, Any], spaces: Spaces, agent: int) -> np.ndarray:
    key = spaces.extra_key
    if isinstance(seen, dict) and key in seen:
        extra = seen[key]
    elif key in infos:
        extra = infos[key] if spaces.layout == "single" else infos[key][:, agent]
    else:
        raise InputError(f"dataset {name} has no {key!r} in its observations or infos.")
    size = np.size(extra[0])
    if size > spaces.extra_size or (spaces.num_agents == 1 and size < spaces.extra_size):
        raise InputError(f"{key!r} has {size} values in {name}, but {spaces.extra_size} in the env.")
    return np.asarray(extra)
