"""Whether a storage lives on the learning device or in main memory."""

from pathlib import Path
from unittest.mock import patch

import pytest
import simulated_device
import torch
from harness import SMALL, Parts, read_checkpoint, train
from simulated_device import simulate
from torch.torch_version import TorchVersion

from rltrain.data.replay.buffer import ReplayBuffer
from rltrain.data.replay.storage import Storage, StorageLayout, saved_placement

CUDA = torch.device("cuda", 0)


@pytest.fixture
def layout():
    return StorageLayout(Parts(f"{SMALL['dqn']} env=toy_envs:Film").plan.spaces, 16, 1)


@pytest.mark.parametrize(
    ("share_of_free", "saved", "expected"),
    [
        (0.6, None, "cuda"),
        (0.8, None, "cpu"),
        (0.1, "host", "cpu"),
        (0.8, "device", "cuda"),
        (0.95, "device", "cpu"),
    ],
)
def test_a_resumed_storage_keeps_its_placement_if_it_fits(share_of_free, saved, expected, layout, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (layout.bytes / share_of_free, 10**12))
    assert layout.choose_device(CUDA, saved).type == expected


@pytest.mark.parametrize(
    ("size", "version", "expected"),
    [(2**31, "2.13.0", "mps"), (2**31 + 1, "2.13.1", "cpu"), (2**31 + 1, "2.14.0", "mps")],
)
def test_what_mps_would_read_as_zeros_stays_on_the_host(size, version, expected, layout, monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    layout.bytes = size
    assert layout.choose_device(torch.device("mps")).type == expected


def reasons_on_a_device(layout):
    states = [{"placement": "device"}, {"placement": "host"}, {"placement": None}]
    storages = [Storage(layout, simulated_device.device(), placement) for placement in (None, "host")]
    return [[storage.why_inexact(state) for state in states] for storage in storages]


def test_a_changed_or_unknown_placement_is_reported_as_inexact(layout):
    unknown = "this checkpoint does not say whether the replay buffer was on the device"
    assert simulate(reasons_on_a_device, layout) == [
        [None, "the replay buffer was on the host, now on the device", unknown],
        ["the replay buffer was on the device, now on the host", None, unknown],
    ]
    assert Storage(layout, torch.device("cpu")).why_inexact({"placement": None}) is None
    assert saved_placement(None) is None


def devices_of_priorities(layout):
    replay = ReplayBuffer(Storage(layout, simulated_device.device(), "host"), priority_alpha=0.5)
    return replay.storage.device.type, replay.priorities.tree.levels[0].device.type


def test_priorities_are_summed_on_the_device_even_if_the_steps_are_on_the_host(layout):
    assert simulate(devices_of_priorities, layout) == ("cpu", "simulated")


def train_with_a_full_device(line):
    with patch.object(StorageLayout, "choose_device", lambda *_: torch.device("cpu")):
        train(f"{line} stop_at_step=16")
        return train(line)


@pytest.mark.parametrize(
    "algo",
    [
        f"{SMALL['sac']} env=Pendulum algo.warmup_steps=8",
        f"{SMALL['rainbow']} env=toy_envs:Film algo.atoms=3 algo.warmup_steps=8 algo.updates_per_step=0.125",
        f"{SMALL['sil']} env=toy_envs:Masked algo.imitation_updates=1 env.num_envs=1",
    ],
    ids=["sac", "rainbow", "sil"],
)
def test_the_place_of_replay_changes_no_weights_and_is_shown_and_saved(algo):
    line = f"{algo} network=mlp env.backend=sync algo.horizon=8 total_steps=24 eval.episodes=1 eval.max_steps=2"
    weights = simulate(train_with_a_full_device, f"{line} run_dir=apart")["weights_sha256"]
    assert weights == simulate(train, f"{line} run_dir=together")["weights_sha256"]
    assert "100 steps, in main memory" in Path("apart/train.log").read_text()
    assert "100 steps, on simulated:0" in Path("together/train.log").read_text()
    saved = [read_checkpoint(f"{run}/checkpoints/step_0000000024.safetensors") for run in ("apart", "together")]
    assert [saved_placement(tree["learner"]["replay"]) for tree in saved] == ["host", "device"]
