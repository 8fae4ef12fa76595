"""Storing steps and frames, and saving them."""

from pathlib import Path

import pytest
from buffers import CPU, everything, new_buffer
from harness import SMALL, Parts, train, train_and_kill
from torch.testing import assert_close

from rltrain.engine.randomness import Random
from rltrain.errors import InputError
from rltrain.replay import ring
from rltrain.replay.storage import Layout
from rltrain.runs.checkpoints import Checkpoints, ChunkStore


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
    assert Layout(spaces, 1_000_000, 4).bytes == pytest.approx(7.1e9, rel=0.01)
    monkeypatch.setattr("rltrain.replay.storage.allowed_memory", lambda: 4e9)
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
