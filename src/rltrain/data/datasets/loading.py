"""Finds datasets, checks them against the env, reads them into a storage, and summarises what they hold."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from rltrain.data.datasets.arrays import SUFFIX, ArrayDataset
from rltrain.data.datasets.episodes import agent_part, as_rollout
from rltrain.data.replay.storage import CONTINUES_EPISODE, Storage, StorageLayout
from rltrain.errors import InputError, suggest
from rltrain.spaces.agents import Spaces
from rltrain.spaces.nested import describe_space, leaves
from rltrain.spaces.observations import MASK_KEY
from rltrain.system.imports import import_extra
from rltrain.trust.approvals import Action, require_approval

log = logging.getLogger("rltrain")


def whole_space(spaces: Spaces, parts: tuple[gym.Space, ...]) -> gym.Space:
    """Combine the agents' spaces into the single space that a dataset stores."""
    if spaces.layout == "single":
        return parts[0]
    if spaces.layout == "named":
        return gym.spaces.Dict({str(agent): part for agent, part in zip(spaces.agents, parts)})
    return gym.spaces.Tuple(parts)


def _newest_first(unversioned: Path) -> list[Path]:
    pattern = re.compile(rf"{re.escape(unversioned.name)}-v([0-9]+)")
    versions = {int(match[1]): path for path in unversioned.parent.glob("*") if (match := pattern.fullmatch(path.name))}
    return [versions[number] for number in sorted(versions, reverse=True)]


def _open(name: str, spaces: Spaces, with_actions: bool, needs_rewards: bool) -> Any:
    if name.endswith(SUFFIX):
        if spaces.extra_key:
            raise InputError(f"algo.observation_key needs a Minari dataset, and {name} is a file of arrays.")
        spaces.refuse_variable_sets("a file of arrays")
        actions = whole_space(spaces, spaces.action_spaces) if with_actions else None
        observations = whole_space(spaces, spaces.observation_spaces)
        return ArrayDataset(Path(name).expanduser(), observations, actions, needs_rewards)
    minari = import_extra("minari", "imitation")
    folders = [Path(name).expanduser(), minari.storage.get_dataset_path() / name]
    folders += _newest_first(folders[1])
    for folder in folders:
        for data in (folder / "data", folder):
            if (data / "metadata.json").is_file():
                return _open_minari(minari, name, data)
    hint = suggest(name, local) if (local := minari.list_local_datasets()) else "There are no local datasets."
    raise InputError(f"no Minari dataset at {name}. {hint} `rltrain eval RUN record=NAME` makes one.")


def _open_minari(minari: Any, name: str, folder: Path) -> Any:
    try:
        metadata = json.loads((folder / "metadata.json").read_bytes())
        if (version := metadata["minari_version"]) not in minari.supported_dataset_versions:
            raise InputError(
                f"dataset {name} was written by Minari {version}, which the installed Minari {minari.__version__} "
                "cannot read. If that is newer, run `pip install -U minari`. Otherwise record the dataset again."
            )
        _check_names_no_code(name, metadata)
        return minari.MinariDataset(folder)
    except InputError:
        raise
    except ImportError as error:  # its storage format needs another of Minari's extras
        raise InputError(f"cannot read dataset {name}: {error}") from None
    except (OSError, ValueError, KeyError, TypeError, AssertionError, NotImplementedError) as error:
        raise InputError(f"dataset {name} is damaged ({error!r:.200}). Copy or record it again.") from None


def _check_names_no_code(name: str, metadata: dict[str, Any]) -> None:
    """Require approval if the dataset lacks its spaces, because Minari then calls the entry point that it names."""
    if not {"observation_space", "action_space"} <= metadata.keys():
        spec = metadata.get("env_spec")
        require_approval([Action(f"build the env {spec!s:.300}", ["dataset", spec])], f"dataset {name}")


def load_dataset(
    names: str | list[str],
    spaces: Spaces,
    with_actions: bool,
    device: torch.device,
    info_keys: Sequence[str] = (),
    needs_rewards: bool = False,
) -> Storage:
    """Store all episodes in order, as if from one env. An `extra_key` entry replaces the observation."""
    names = [names] if isinstance(names, str) else names
    datasets = [(name, _open(name, spaces, with_actions, needs_rewards)) for name in names]
    for name, dataset in datasets:
        _check_spaces(name, dataset, spaces, with_actions)
        if not dataset.total_episodes:
            raise InputError(f"dataset {name} has no episodes.")
    masks = [slot.mask_field for slot in spaces.action_slots] if spaces.masked and with_actions else []
    kept = ("extra", "alive", *masks) if spaces.extra_key else spaces.fields
    fields = {field: spaces.fields[field] for field in kept if field in spaces.fields}
    steps = sum(int(dataset.total_steps) for _, dataset in datasets)
    storage = Storage(StorageLayout(spaces, steps, 1, fields, lossless=True), device)
    for name, dataset in datasets:
        for episode in dataset.iterate_episodes():
            try:
                storage.add(as_rollout(episode, spaces, with_actions, device, info_keys))
            except InputError as error:
                raise InputError(f"dataset {name}, episode {episode.id}: {error}") from None
            storage.end_episodes()
    if masks and not has_masks(storage, spaces):
        log.warning(
            "the demonstrations have no %s, so every action counts as allowed in them, and one that is seldom "
            "allowed will seem unwanted. Record them with their masks.",
            MASK_KEY,
        )
    return storage


def has_masks(dataset: Storage, spaces: Spaces) -> bool:
    """Return whether any step of the dataset forbids an action."""
    columns = dataset.steps.columns
    return any(
        (columns[slot.mask_field].numpy(force=True) != slot.usable).any()
        for slot in spaces.action_slots
        if slot.mask_field in columns
    )


def _check_spaces(name: str, dataset: Any, spaces: Spaces, with_actions: bool) -> None:
    compared = {} if spaces.extra_key else {"observations": (dataset.observation_space, spaces.observation_spaces)}
    if with_actions:
        compared["actions"] = dataset.action_space, spaces.action_spaces
    for what, (dataset_space, parts) in compared.items():
        in_dataset = describe_space(dataset_space)
        in_env = describe_space(whole_space(spaces, parts))
        if in_dataset != in_env:
            raise InputError(
                f"the {what} of dataset {name} are {in_dataset}, but the env's are {in_env}. Use another dataset."
            )
    if with_actions:
        _check_bounds(name, dataset.action_space, spaces)


def _check_bounds(name: str, dataset_space: gym.Space, spaces: Spaces) -> None:
    for agent, space in enumerate(spaces.action_spaces):
        for (_, in_dataset), (_, in_env) in zip(leaves(agent_part(spaces, dataset_space, agent)), leaves(space)):
            if isinstance(in_env, gym.spaces.Box) and not np.allclose(
                [in_dataset.low, in_dataset.high], [in_env.low, in_env.high]
            ):
                raise InputError(
                    f"the actions of dataset {name} are {in_dataset}, but the env's are {in_env}. Use another dataset."
                )


class ExpertEndings(NamedTuple):
    indices: Tensor  # [endings]: the index in the dataset of each terminating step
    agents: Tensor  # [endings]: the agent that terminated
    share: float  # the share of all agent steps that terminate
    episode_length: int  # the mean, over all episodes

    def discounted_length(self, gamma: float) -> float:
        """Return γ + γ² + ..., with one term for each step of the mean episode."""
        return self.episode_length if gamma == 1 else gamma * (1 - gamma**self.episode_length) / (1 - gamma)


def find_endings(dataset: Storage) -> ExpertEndings | None:
    """Return the dataset's terminations, or None if no agent ever terminates."""
    columns = dataset.steps.columns
    valid = columns.get(dataset.validity_column, torch.ones_like(columns["terminated"]))
    indices, agents = (columns["terminated"] & valid).nonzero(as_tuple=True)
    if not len(indices):
        return None
    episodes = int((~columns[CONTINUES_EPISODE]).sum())
    return ExpertEndings(indices, agents, len(indices) / int(valid.sum()), round(len(dataset) / episodes))
