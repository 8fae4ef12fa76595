"""Rotation, damage and full disks."""

import errno
import gc
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import (
    SMALL,
    read_checkpoint,
    rows,
    summary,
    train,
)

import rltrain
from rltrain.checkpoint.archive import write_archive
from rltrain.errors import InputError, RunError


def test_a_checkpoint_keeps_the_statistics_of_its_own_time(cli):
    train(f"{SMALL['a2c']} env=toy_envs:Counter wrappers=mujoco total_steps=16 checkpoint.keep=5 run_dir=r")
    first = Path("r/checkpoints/step_0000000016.safetensors")
    tree = read_checkpoint(first)
    tree["weights"]["normalize_observation.moments.vector.mean"].fill_(10)
    tree["weights"]["normalize_observation.moments.vector.variance"].fill_(4)
    write_archive(first, tree)
    cli("resume r total_steps=64")
    policy = rltrain.load("r", at=16)
    policy.act(np.array([500.0]))
    assert policy._algorithm.normalize_observation(torch.tensor([14.0]), "vector").item() == 2.0


TINY = f"{SMALL['ppo']} env=CartPole env.backend=sync"


def test_rotation_keeps_the_newest_and_the_best():
    train(f"{TINY} total_steps=160 checkpoint.every=16 eval.every=16 checkpoint.keep=3 run_dir=r")
    names = sorted(path.stem for path in Path("r/checkpoints").iterdir())
    assert names == ["best", "step_0000000128", "step_0000000144", "step_0000000160"]
    assert read_checkpoint(Path("r/checkpoints/best.safetensors"))["eval_return"] == max(
        row["eval/return"] for row in rows("r")
    )
    with pytest.raises(InputError, match="latest, best, 128, 144, 160"):
        rltrain.load("r", at=16)


@pytest.mark.parametrize("damage", ["cut", "flipped", "chunk"])
def test_a_damaged_checkpoint_gives_way_to_the_last_good_one(damage, cli):
    line = f"{SMALL['dqn']} env=CartPole env.num_envs=1 total_steps=96 checkpoint.every=32"
    train(f"{line} stop_at_step=64 run_dir=r")
    path = Path("r/checkpoints/step_0000000064.safetensors")
    data = path.read_bytes()
    if damage == "chunk":
        Path("r/checkpoints/replay", read_checkpoint(path)["chunks"][-1] + ".safetensors").unlink()
    else:
        path.write_bytes(data[:-100] if damage == "cut" else data[:-1] + bytes([data[-1] ^ 1]))
    Path("r/checkpoints/step_0000000080.safetensors.partial").write_bytes(data[:50])
    assert "at step 32" in cli("resume r").out
    assert summary("r")["weights_sha256"] == train(line)["weights_sha256"]
    assert not list(Path("r").rglob("*.partial"))


def test_a_full_disk_leaves_the_last_checkpoint_intact(monkeypatch):
    def fill_disk(row):
        def fail(descriptor):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        if row["step"] == 48:
            disk.setattr(os, "fsync", fail)

    line = f"{TINY} total_steps=96 log.every=16 checkpoint.every=32 checkpoint.keep=1"
    with monkeypatch.context() as disk, pytest.raises(RunError, match=r"(?s)No space left.*step 32 is intact"):
        train(f"{line} run_dir=r", callback=fill_disk)
    assert train(f"{line} run_dir=r")["weights_sha256"] == train(line)["weights_sha256"]


def test_damage_that_cannot_be_mended_is_explained_and_nothing_is_overwritten(cli):
    train(f"{TINY} total_steps=64 stop_at_step=16 run_dir=good")
    for name, old, new, message in [
        ("config.yaml", b"format_version: 3", b"format_version: 99", "format version 99"),
        ("config.yaml", b"algo:", b"algo: [", "missing, damaged"),
        (
            "checkpoints/step_0000000016.safetensors",
            b'"format_version":"3"',
            b'"format_version":"9"',
            "Upgrade rltrain",
        ),
        ("checkpoints/step_0000000016.safetensors", b"{", b"[", "no checkpoint is whole"),
    ]:
        shutil.rmtree("r", ignore_errors=True)
        path = Path(shutil.copytree("good", "r"), name)
        path.write_bytes(damaged := path.read_bytes().replace(old, new, 1))
        result = cli("resume r")
        assert (result.code, message in result.err, path.read_bytes()) == (2, True, damaged)
    for name in ("summary.json", "metrics.jsonl"):
        Path("good", name).write_text("{broken")
    assert cli("resume good").code == 0 and summary("good")["steps"] == 64


def test_a_checkpoint_from_a_gpu_opens_and_continues_without_one(cli):
    train(f"{TINY} total_steps=64 stop_at_step=32 run_dir=r")
    path, config = Path("r/checkpoints/step_0000000032.safetensors"), Path("r/config.yaml")
    tree = read_checkpoint(path)
    tree["config"]["device"] = tree["arithmetic"]["device"] = "cuda"
    write_archive(path, tree)
    config.write_text(config.read_text().replace("device: cpu", "device: cuda"))
    assert rltrain.load("r").act(np.zeros(4)) in (0, 1)
    assert "device was cuda, now cpu" in cli("resume r device=cpu").out


def test_a_save_leaves_no_copies_for_the_garbage_collector():
    def copies():
        return sum(type(each) is torch.Tensor and each.shape == (1234,) for each in gc.get_objects())

    tree = {"weights": [torch.zeros(1234)]}
    gc.disable()
    try:
        write_archive(Path("saved"), tree)
        assert copies() == 1
    finally:
        gc.enable()


def test_a_run_that_has_lost_its_checkpoints_is_not_begun_again(cli):
    train(f"{SMALL['a2c']} total_steps=16 run_dir=r")
    shutil.rmtree("r/checkpoints")
    before = rows("r")
    assert "checkpoints are missing" in cli("resume r total_steps=32").err and rows("r") == before
