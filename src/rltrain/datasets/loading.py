"""Reads demonstrations from Minari datasets.

A PettingZoo env's are Dict spaces by agent, and `infos["alive"]` [steps + 1, agents] says who was present.
"""

from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rltrain.envs.backends.sync import concatenate
from rltrain.errors import InputError, suggest
from rltrain.spaces.agents import Spaces, describe_space
from rltrain.spaces.observations import Arrays
from rltrain.system.imports import import_extra


class Demonstrations(NamedTuple):
    """Encoded like a rollout: [steps, agents, ...]."""

    observation: Arrays
    next_observation: Arrays
    action: np.ndarray | None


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


def _open(name: str) -> Any:
    minari = import_extra("minari", "imitation")
    folders = [Path(name).expanduser(), minari.storage.get_dataset_path() / name]
    folders += sorted(folders[1].parent.glob(f"{folders[1].name}-v[0-9]*"), reverse=True)
    for folder in folders:
        for data in (folder / "data", folder):
            if (data / "metadata.json").is_file():
                return minari.MinariDataset(data)
    hint = suggest(name, local) if (local := minari.list_local_datasets()) else "There are no local datasets."
    raise InputError(f"no Minari dataset at {name}. {hint} `rltrain eval RUN record=NAME` makes one.")


def load_demonstrations(name: str, spaces: Spaces, with_actions: bool) -> Demonstrations:
    dataset = _open(name)
    wanted = {} if spaces.extra_key else {"observations": (dataset.observation_space, spaces.observation_spaces)}
    if with_actions:
        wanted["actions"] = dataset.action_space, spaces.action_spaces
    for what, (found, parts) in wanted.items():
        theirs, ours = describe_space(found), describe_space(whole_space(spaces, parts))
        if theirs != ours:
            raise InputError(
                f"the {what} of dataset {name} are {theirs}, but the env's are {ours}. Use another dataset."
            )
    if with_actions and spaces.continuous:
        _check_bounds(name, dataset.action_space, spaces)
    episodes = [_encode(name, episode, spaces, with_actions) for episode in dataset.iterate_episodes()]
    if not episodes:
        raise InputError(f"dataset {name} has no episodes.")
    observations, next_observations, actions = zip(*episodes)
    action = np.concatenate(actions) if with_actions else None
    return Demonstrations(concatenate(observations), concatenate(next_observations), action)


def _check_bounds(name: str, found: gym.Space, spaces: Spaces) -> None:
    ours: Any
    for agent, ours in enumerate(spaces.action_spaces):
        theirs = _agent_part(spaces, found, agent)
        if not np.allclose([theirs.low, theirs.high], [ours.low, ours.high]):
            raise InputError(f"the actions of dataset {name} are {theirs}, but the env's are {ours}. Use another.")


def _encode(name: str, episode: Any, spaces: Spaces, with_actions: bool) -> Demonstrations:
    length, infos, key = len(episode.rewards), episode.infos or {}, spaces.extra_key
    encoded = spaces.blank(length + 1)
    action = np.zeros((length, spaces.num_agents, spaces.action_size), np.float32 if spaces.continuous else np.int64)
    for agent, codec in enumerate(spaces.actions):
        seen = _agent_part(spaces, episode.observations, agent)
        if key is None:
            for step in range(length + 1):
                spaces.observations[agent].write(at_step(seen, step), encoded, (step, agent))
        else:
            if isinstance(seen, dict) and key in seen:
                extra = seen[key]
            elif key in infos:
                extra = infos[key] if spaces.layout == "single" else infos[key][:, agent]
            else:
                raise InputError(f"dataset {name} has no {key!r} in its observations or infos.")
            if np.size(extra[0]) > spaces.extra_size or (
                spaces.num_agents == 1 and np.size(extra[0]) < spaces.extra_size
            ):
                raise InputError(
                    f"{key!r} has {np.size(extra[0])} values in {name}, but {spaces.extra_size} in the env."
                )
            encoded["extra"][:, agent, : np.size(extra[0])] = np.reshape(extra, (length + 1, -1))
        if with_actions:
            action[:, agent, : codec.size] = [
                codec.encode(each) for each in _agent_part(spaces, episode.actions, agent)
            ]
    if key is not None:
        encoded = {field: encoded[field] for field in ("extra", "alive") if field in encoded}
    if "alive" in encoded:
        encoded["alive"][:] = infos.get("alive", True)
    before, after = ({field: values[part] for field, values in encoded.items()} for part in (slice(-1), slice(1, None)))
    return Demonstrations(before, after, action)
