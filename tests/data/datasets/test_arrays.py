"""Datasets from a user's own arrays, and Minari datasets that cannot be read."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from buffers import CPU, everything
from by_hand import LINE, TWO, spaces_of
from gymnasium.spaces import Box, Dict, Discrete
from recipes import write_dataset
from toy_envs import Counter

from rltrain.data.datasets.loading import load_dataset
from rltrain.data.replay.buffer import ReplayBuffer
from rltrain.errors import InputError
from rltrain.spaces.agents import Spaces

# The first episode terminates, the second is truncated, and the logs end within the third.
LOGS = {
    "observations": np.arange(7.0),
    "actions": np.array([0, 1, 0, 1, 0, 1, 0]),
    "rewards": 10.0 * np.arange(7),
    "terminated": np.arange(7) == 1,
    "truncated": np.arange(7) == 4,
}


def load(spaces=None, info_keys=(), needs_rewards=True, **changes):
    np.savez("logs.npz", **{name: array for name, array in (LOGS | changes).items() if array is not None})
    return load_dataset("logs.npz", spaces or spaces_of(TWO), True, CPU, info_keys, needs_rewards)


def transitions(dataset):
    batch = everything(ReplayBuffer(dataset))
    columns = batch.observation["observation"], batch.reward, batch.discount, batch.next_observation["observation"]
    return list(zip(*(column.flatten().tolist() for column in columns)))


def test_no_transition_crosses_the_end_of_an_episode_and_minari_is_not_needed(monkeypatch):
    monkeypatch.setitem(sys.modules, "minari", None)
    assert transitions(load()) == [(0, 0, 0.5, 1), (1, 10, 0, 1), (2, 20, 0.5, 3), (3, 30, 0.5, 4), (5, 50, 0.5, 6)]


def test_next_observations_keep_the_last_step_of_a_truncated_episode_and_d4rls_names_work():
    flags = {"terminated": None, "truncated": None, "terminals": LOGS["terminated"], "timeouts": LOGS["truncated"]}
    dataset = load(next_observations=np.array([1, -2, 3, 4, -5, 6, -7]), **flags)
    assert [(discount, after) for *_, discount, after in transitions(dataset)] == [
        *[(0.5, 1), (0, -2)],
        *[(0.5, 3), (0.5, 4), (0.5, -5)],
        *[(0.5, 6), (0.5, -7)],
    ]


def test_parts_units_and_infos_are_read():
    spaces = Spaces("single", (0,), (Dict(place=LINE, gear=Discrete(7)),), (Box(0, 4, (1,)),))
    parts = {"observations.place": np.arange(7) / 8, "observations/gear": np.arange(7), "infos.cost": -np.arange(7)}
    dataset = load(spaces, ["cost"], False, observations=None, rewards=None, **parts)
    steps = dataset.gather(dataset.indices(0, 5)[None])
    assert steps.action.flatten().tolist() == [-1, -0.5, -1, -0.5, -0.5]
    assert steps.info["cost"].flatten().tolist() == [0, -1, -2, -3, -5]
    assert steps.observation["observation.gear"].flatten().tolist() == [0, 1, 2, 3, 5]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": None}, "it has no array rewards"),
        ({"truncated": None}, "it has no array truncated. Give both"),
        ({"observations": np.arange(8.0)}, "observations has 8 rows, and .* has 7"),
        ({"observations": np.zeros((7, 2))}, r"observations has the shape \(7, 2\), but the env needs \(7, 1\)"),
        ({"rewards": np.array([0, 0, np.nan, 0, 0, 0, 0])}, "rewards is not finite in row 2"),
        ({"actions": np.full(7, 0.5)}, "actions holds 0.5, but the env's are int64"),
        ({"actions": np.full(7, 2)}, "episode 0: its action 2 is not one of"),
        ({"actions": np.array([{}] * 7)}, "not a file of numeric arrays"),
        ({"info_keys": ["cost"]}, "do not have a number 'cost' for each step"),
        (dict.fromkeys(LOGS, np.zeros(0)), "it has no steps"),
    ],
)
def test_a_fault_in_the_arrays_is_named(changes, message):
    with pytest.raises(InputError, match=f"dataset logs.npz.*{message}"):
        load(**changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"minari_version": "9.0.0"}, "Minari 9.0.0.*pip install -U minari"), ({"data_format": "tape"}, "is damaged")],
)
def test_a_dataset_that_minari_cannot_read_gives_a_message(changes, message):
    write_dataset("shown", Counter(), [(np.zeros((2, 1), "f"), [0], [0.0])])
    file = Path(os.environ["MINARI_DATASETS_PATH"], "shown-v0", "data", "metadata.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(InputError, match=message):
        load_dataset("shown", spaces_of(TWO), True, CPU)
