"""The replay buffer."""

from pathlib import Path

import numpy as np
import pytest
import torch
from harness import SMALL, Parts, train, train_and_kill
from torch.testing import assert_close

from rltrain.engine.randomness import Random
from rltrain.errors import InputError
from rltrain.replay import buffer, ring
from rltrain.replay.buffer import Layout, Replay
from rltrain.replay.priorities import SumTree
from rltrain.runs.checkpoints import Checkpoints, ChunkStore

CPU = torch.device("cpu")


def everything(replay, gamma=0.5, n_step=1):
    indices = torch.arange(replay.oldest, replay.steps.written) % replay.capacity
    return replay.transitions(indices, torch.ones(len(indices)), gamma, n_step, lambda reward: reward)


@pytest.mark.parametrize(("truncate", "target"), [(True, 3.5), (False, 1.5)])
def test_an_n_step_window_stops_at_the_episodes_end(truncate, target):
    parts = Parts(f"algo=dqn env=toy_envs:Counter env.kwargs={{length:2,terminate:{not truncate},truncate:{truncate}}}")
    parts.algorithm.replay.add(parts.collect(4))
    batch = everything(parts.algorithm.replay, n_step=3)
    assert batch.reward[0] + batch.discount[0] * 8 == target and batch.next_observation["vector"][0] == 2


@pytest.mark.parametrize(("envs", "n_step", "seed"), [(1, 1, 0), (1, 3, 1), (3, 4, 2), (2, 30, 3)])
def test_n_step_transitions_equal_a_slow_reference_as_the_ring_wraps(envs, n_step, seed):
    torch.manual_seed(seed)
    parts = Parts(f"algo=dqn env=CartPole env.num_envs={envs} env.max_episode_steps=13")
    replay, history = Replay(parts.plan.spaces, 40, envs, CPU), []
    for _ in range(16):
        rollout = parts.collect(3)
        rollout = rollout._replace(reward=torch.randn_like(rollout.reward))
        replay.add(rollout)
        columns = (
            rollout.observation["vector"],
            rollout.reward,
            rollout.terminated,
            rollout.done,
            rollout.next_observation["vector"],
        )
        history += zip(*(column.flatten(0, 2) for column in columns))
        batch = everything(replay, 0.9, n_step)
        for row, number in enumerate(range(max(0, len(history) - 40 // envs * envs), len(history))):
            total, discount = 0, 1
            for _, reward, terminated, done, next_observation in history[number::envs][:n_step]:
                total, discount, last = total + discount * reward, discount * 0.9 * ~terminated, next_observation
                if done:
                    break
            assert batch.observation["vector"][row].equal(history[number][0]) and batch.next_observation["vector"][
                row
            ].equal(last)
            assert np.allclose([batch.reward[row], batch.discount[row]], [total, discount], atol=1e-5)


@pytest.mark.parametrize("prioritized", [False, True])
def test_a_frame_is_stored_once_and_stays_in_its_episode(prioritized):
    parts = Parts("algo=dqn env=toy_envs:Film wrappers.frame_stack.frames=2 network=mlp")
    replay, history = Replay(parts.plan.spaces, 30, 1, CPU, 0.6 if prioritized else None), []
    for step in range(100):
        rollout = parts.collect(1)
        replay.add(rollout)
        history.append(
            [images["image0"][0, 0, 0, :, 0, 0].tolist() for images in (rollout.observation, rollout.next_observation)]
        )
        batch = everything(replay)
        stored = [images["image0"][:, :, 0, 0].tolist() for images in (batch.observation, batch.next_observation)]
        assert [list(pair) for pair in zip(*stored)] == history[-len(replay) :]
        if step == 2:
            assert stored == [[[0, 1], [1, 2], [0, 10]], [[1, 2], [2, 3], [10, 11]]]
        indices, _ = replay.draw(50, Random(step, CPU))
        assert set(indices.tolist()) <= {number % 30 for number in range(replay.oldest, replay.steps.written)}
    assert replay.frames["image0"].written == 50 * 4  # the padding and three frames


def test_images_that_share_no_frames_are_still_stored_right():
    parts = Parts(
        "algo=dqn env=toy_envs:Strict env.kwargs.observation=hwc wrappers.frame_stack.frames=2 env.num_envs=2"
    )
    rollout = parts.collect(3)
    for images in (rollout.observation, rollout.next_observation):
        images["image0"].random_(256)
    parts.algorithm.replay.add(rollout)
    batch = everything(parts.algorithm.replay)
    assert batch.observation["image0"].equal(rollout.observation["image0"].flatten(0, 2))
    assert batch.next_observation["image0"].equal(rollout.next_observation["image0"].flatten(0, 2))


def test_a_million_atari_steps_take_7_gb_or_are_refused(monkeypatch):
    spaces = Parts("algo=dqn env=Pong algo.buffer_size=100 env.num_envs=1").plan.spaces
    assert Layout(spaces, 1_000_000, 4).bytes == pytest.approx(7.1e9, rel=0.01)
    monkeypatch.setattr(buffer, "allowed_memory", lambda: 4e9)
    with pytest.raises(InputError, match=r"needs 7\.2 GB.*4\.0 GB"):
        train("algo=dqn env=Pong")
    assert not Path("runs").exists()


@pytest.mark.parametrize("capacity", [1, 31, 33, 1025, 40_000])
def test_the_sum_tree_equals_a_search_of_the_cumulative_sum(capacity):
    tree, priorities = SumTree(capacity, CPU), torch.zeros(capacity)
    for _ in range(3):
        index = torch.randperm(capacity)[: capacity // 2 + 1]
        tree[index] = priorities[index] = torch.randint(1, 9, index.shape).float()
    uniform = torch.full((64,), 0.5)
    mass = (torch.arange(64) + uniform) / 64 * priorities.sum()
    assert tree.sample(uniform).equal(torch.searchsorted(priorities.cumsum(0), mass, right=True))
    tree[torch.arange(capacity)] = priorities = torch.rand(capacity) * (torch.arange(capacity) % 7 == 0)
    for edge in (0.0, 1 - 2**-24):
        assert (priorities[tree.sample(torch.full((4096,), edge))] > 0).all()


def test_priorities_set_how_often_and_with_what_weight_a_step_is_drawn():
    parts = Parts("algo=dqn env=toy_envs:Counter")
    replay = Replay(parts.plan.spaces, 10, 1, CPU, priority_exponent=0.5)
    replay.add(parts.collect(2))
    replay.prioritize(torch.tensor([0, 1]), torch.tensor([1.0, -9.0]))
    indices, weight = replay.draw(1000, Random(0, CPU), beta=2.0)
    assert (indices == 1).sum().item() == pytest.approx(750, abs=1)
    assert_close(weight, torch.where(indices == 1, 1 / 9, 1.0))
    replay.add(parts.collect(1))
    assert replay.priorities[2].item() == pytest.approx(3)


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
        replays.append((everything(parts.algorithm.replay), parts.algorithm.replay.priorities.levels))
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
