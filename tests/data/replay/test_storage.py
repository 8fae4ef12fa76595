"""Storing steps and frames, and saving them."""

from pathlib import Path

import pytest
import torch
from buffers import CPU, everything, new_buffer
from harness import SMALL, Parts, train, train_and_kill
from torch.testing import assert_close

from rltrain.checkpoint.store import Checkpoints, ChunkStore
from rltrain.data.replay import ring
from rltrain.data.replay.storage import Storage, StorageLayout
from rltrain.errors import InputError
from rltrain.maths.trees import take, tree_map
from rltrain.runtime.randomness import Random


@pytest.mark.parametrize("prioritized", [False, True])
def test_a_frame_is_stored_once_and_stays_in_its_episode(prioritized):
    parts = Parts("algo=dqn env=toy_envs:Film wrappers.frame_stack.frames=2 network=mlp")
    replay, history = new_buffer(parts, 30, 0.6 if prioritized else None), []
    for step in range(100):
        rollout = parts.collect(1)
        replay.add(rollout)
        history.append(
            [
                images["observation"][0, 0, 0, :, 0, 0].tolist()
                for images in (rollout.observation, rollout.next_observation)
            ]
        )
        batch = everything(replay)
        stored = [images["observation"][:, :, 0, 0].tolist() for images in (batch.observation, batch.next_observation)]
        assert [list(pair) for pair in zip(*stored)] == history[-len(replay.storage) :]
        if step == 2:
            assert stored == [[[0, 1], [1, 2], [0, 10]], [[1, 2], [2, 3], [10, 11]]]
        indices, _ = replay.sample(50, Random(step, CPU))
        assert set(indices.tolist()) <= {number % 30 for number in range(replay.storage.oldest, replay.storage.written)}
    assert replay.storage.frames["observation"].written == 50 * 4  # the padding and three frames


def test_images_that_share_no_frames_are_still_stored_right():
    parts = Parts(
        "algo=dqn env=toy_envs:Strict env.kwargs.observation=hwc wrappers.frame_stack.frames=2 env.num_envs=2"
    )
    rollout = parts.collect(3)
    for images in (rollout.observation, rollout.next_observation):
        images["observation"].random_(256)
    parts.algorithm.replay.add(rollout)
    batch = everything(parts.algorithm.replay)
    assert batch.observation["observation"].equal(rollout.observation["observation"].flatten(0, 2))
    assert batch.next_observation["observation"].equal(rollout.next_observation["observation"].flatten(0, 2))


def test_a_million_atari_steps_take_7_gb_or_are_refused(monkeypatch):
    spaces = Parts("algo=dqn env=Pong algo.buffer_size=100 env.num_envs=1").plan.spaces
    assert StorageLayout(spaces, 1_000_000, 4).bytes == pytest.approx(7.1e9, rel=0.01)
    monkeypatch.setattr("rltrain.data.replay.storage.allowed_memory", lambda: 4e9)
    with pytest.raises(InputError, match=r"needs 7\.2 GB.*4\.0 GB"):
        train("algo=dqn env=Pong")
    assert not Path("runs").exists()


def test_a_killed_run_gets_back_its_transitions_and_does_not_warm_up_again():
    line = f"{SMALL['rainbow']} env=CartPole env.num_envs=1 algo.horizon=5 algo.buffer_size=1000 algo.warmup_steps=100"
    line += " log.every=50 checkpoint.every=300 total_steps=400 algo.updates_per_step=0.2"
    train_and_kill(f"{line} run_dir=killed", 350)
    train(f"{line} run_dir=paused stop_at_step=300")
    replays = []
    for name in ("killed", "paused"):
        parts, store = Parts(line), Checkpoints(Path(name, "checkpoints"))
        tree = store.read("latest")
        parts.learner.load(tree["weights"], tree["learner"], store.chunks)
        replays.append((everything(parts.algorithm.replay), parts.algorithm.replay.priorities.tree.levels))
    assert_close(*replays, rtol=0, atol=0)
    parts.steps = 300
    parts.learner.learn(parts.collect())
    assert len(replays[0][0].reward) == 300 and parts.algorithm.step.calls == 1 and not parts.algorithm.warming_up


def test_saving_writes_only_new_rows_and_drops_old_chunks(monkeypatch):
    written, put = [], ChunkStore.put
    monkeypatch.setattr(ring, "CHUNK_BYTES", 500)
    monkeypatch.setattr(ChunkStore, "put", lambda store, rows: written.append(len(rows["reward"])) or put(store, rows))
    train(f"{SMALL['dqn']} env=CartPole env.num_envs=1 total_steps=400 checkpoint.every=20 checkpoint.keep=1 run_dir=r")
    assert sum(written) == 400 and max(written) == 10
    assert len(list(Path("r/checkpoints/replay").iterdir())) == 10


def test_without_its_replay_a_run_resumes_and_says_what_that_costs(cli):
    train(f"{SMALL['sac']} env=Pendulum total_steps=40 checkpoint.replay=false run_dir=r")
    assert not Path("r/checkpoints/replay").exists()
    result = cli("resume r total_steps=80")
    assert result.code == 0 and "not bit-exact: the replay buffer was not saved" in result.out


def assert_holds_the_last_of(storage, rollout):
    """Every step that it still has, with all its agents."""
    indices = storage.indices(storage.oldest, storage.written)
    found = [storage.observations(indices), storage.next_observations(indices)]
    found += [storage.read(name, indices) for name in ("action", "reward", "terminated")]
    given = rollout.observation, rollout.next_observation, rollout.action, rollout.reward, rollout.terminated
    expected = tree_map(lambda tensor: tensor.flatten(0, 1)[storage.oldest : storage.written], given)
    assert_close(tuple(found), expected, rtol=0, atol=0)


def add_one_by_one(storage, rollout):
    for step in range(len(rollout.reward)):
        storage.add(take(rollout._replace(state={}, bootstrap_indices=()), slice(step, step + 1)))
        assert_holds_the_last_of(storage, rollout)


def test_a_step_is_stored_with_all_its_agents_and_its_episode_lasts_until_all_are_done():
    parts = Parts("algo=ippo env=toy_envs:Leavers env.num_envs=2 env.backend=sync")
    storage, rollout = Storage(StorageLayout(parts.plan.spaces, 13, 2), CPU), parts.collect(9)
    add_one_by_one(storage, rollout)
    assert (storage.oldest, len(storage)) == (6, 12)
    assert storage.read("follows", storage.indices(6, 18, 2)).tolist() == [True, False, True, True, True, False]


def test_each_agents_frames_are_stored_once():
    parts = Parts("algo=ippo env=buffers:TwoScreens env.num_envs=2 env.backend=sync network=mlp")
    storage, rollout = Storage(StorageLayout(parts.plan.spaces, 8, 2), CPU), parts.collect(21)
    add_one_by_one(storage, rollout)
    frames = storage.frames["observation.screen"]
    assert len(storage) == 8 and frames.written == 2 * 2 * 7 * 4 > frames.capacity  # envs, agents, episodes, frames


@pytest.mark.parametrize("lossless", [True, False])
def test_only_a_lossless_storage_keeps_every_step_when_no_frames_are_shared(lossless):
    parts = Parts("algo=dqn env=toy_envs:Film wrappers.frame_stack.frames=2 network=mlp algo.buffer_size=100")
    rollout = parts.collect(20)
    for images in (rollout.observation, rollout.next_observation):
        images["observation"].random_(256)
    storage = Storage(StorageLayout(parts.plan.spaces, 20, 1, lossless=lossless), CPU)
    add_one_by_one(storage, rollout)
    assert len(storage) == (20 if lossless else (20 + 16) // 4)  # a step takes 4 frames, and there are 16 to spare


class Chunks(dict):
    def put(self, tensors):
        self[str(len(self))] = tree_map(torch.clone, tensors)
        return str(len(self) - 1)


FILM = "algo=dqn env=toy_envs:Film wrappers.frame_stack.frames=2 network=mlp algo.buffer_size=100"


def test_a_loaded_buffer_continues_like_the_saved_one():
    parts, chunks = Parts(FILM), Chunks()
    saved, loaded = new_buffer(parts, 10, 1), new_buffer(parts, 10, 1)
    for _ in range(5):
        saved.add(parts.collect(3))
    saved.update_priorities(torch.tensor([2]), torch.tensor([7.0]))
    loaded.load(saved.save(chunks), chunks)
    assert loaded.storage.newest == 14
    rollout = parts.collect(1)
    for replay in (saved, loaded):
        replay.add(rollout)
    assert_close(*((everything(each, n_step=2), each.priorities.tree.levels) for each in (saved, loaded)))
    assert loaded.storage.frames["observation"].written == saved.storage.frames["observation"].written


def test_a_step_that_has_lost_a_frame_or_is_not_ready_cannot_be_drawn():
    parts = Parts(FILM)
    replay = new_buffer(parts, 20, 1)
    for step in range(30):
        rollout = parts.collect(1)
        for images in (rollout.observation, rollout.next_observation):
            images["observation"].random_(256)
        replay.add(rollout)
        drawable = replay.priorities.tree[torch.arange(20)].nonzero().flatten().tolist()
        assert drawable == sorted(number % 20 for number in range(max(0, step - 8), step + 1))

    parts = Parts("algo=dqn env=toy_envs:Counter algo.buffer_size=100")
    replay = new_buffer(parts, 4, 1)
    replay.add(parts.collect(4))
    replay.add(parts.collect(1), ready=False)
    assert replay.priorities.tree[torch.arange(4)].tolist() == [0, 1, 1, 1]


def test_a_layout_counts_the_bytes_that_its_storage_takes_and_refuses_too_many(monkeypatch):
    layout = StorageLayout(Parts(FILM).plan.spaces, 20, 1)
    columns = [column for each in Storage(layout, CPU)._rings().values() for column in each.columns.values()]
    assert layout.bytes == sum(column.nbytes for column in columns)
    monkeypatch.setattr("rltrain.data.replay.storage.allowed_memory", lambda: layout.bytes / 0.85)
    layout.check_memory()
    monkeypatch.setattr("rltrain.data.replay.storage.allowed_memory", lambda: layout.bytes / 0.95)
    with pytest.raises(InputError, match="buffer_size"):
        layout.check_memory()


def test_a_ring_wraps_and_is_restored_from_its_chunks():
    first, second = (ring.Ring(5, {"x": ((2,), torch.int64)}, CPU) for _ in range(2))
    first.chunk_rows, chunks = 2, Chunks()
    for start, stop in ((0, 3), (3, 7), (7, 9)):
        first.append({"x": torch.arange(start, stop)[:, None].expand(-1, 2)})
        state = first.save(chunks)
    assert [chunk[:2] for chunk in state["chunks"]] == [[3, 5], [5, 7], [7, 9]]
    second.load(state, chunks)
    assert second.columns["x"][:, 0].tolist() == first.columns["x"][:, 1].tolist() == [5, 6, 7, 8, 4]
    assert second.written == 9 and ring.bytes_per_row({"x": ((2, 3), torch.int64), "y": ((), torch.bool)}) == 49
