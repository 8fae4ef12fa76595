"""What is read from a storage."""

import numpy as np
import pytest
import torch
from buffers import everything, new_buffer
from harness import Parts

from rltrain.data.replay.samplers import episode_ending_at, following_steps


@pytest.mark.parametrize(("truncate", "target"), [(True, 3.5), (False, 1.5)])
def test_an_n_step_window_stops_at_the_episodes_end(truncate, target):
    parts = Parts(f"algo=dqn env=toy_envs:Counter env.kwargs={{length:2,terminate:{not truncate},truncate:{truncate}}}")
    parts.algorithm.replay.add(parts.collect(4))
    batch = everything(parts.algorithm.replay, n_step=3)
    assert batch.reward[0] + batch.discount[0] * 8 == target and batch.next_observation["observation"][0] == 2


@pytest.mark.parametrize(("envs", "n_step", "seed"), [(1, 1, 0), (2, 2, 4), (1, 3, 1), (3, 4, 2), (2, 30, 3)])
def test_n_step_transitions_equal_a_slow_reference_as_the_ring_wraps(envs, n_step, seed):
    torch.manual_seed(seed)
    parts = Parts(f"algo=dqn env=CartPole env.num_envs={envs} env.max_episode_steps=13")
    replay, history = new_buffer(parts, 40), []
    for _ in range(16):
        rollout = parts.collect(3)
        rollout = rollout._replace(reward=torch.randn_like(rollout.reward))
        replay.add(rollout)
        columns = (
            rollout.observation["observation"],
            rollout.reward,
            rollout.terminated,
            rollout.done,
            rollout.next_observation["observation"],
        )
        history += zip(*(column.flatten(0, 2) for column in columns))
        batch = everything(replay, 0.9, n_step)
        for row, number in enumerate(range(max(0, len(history) - 40 // envs * envs), len(history))):
            total, discount = 0, 1
            for _, reward, terminated, done, next_observation in history[number::envs][:n_step]:
                total, discount, last = total + discount * reward, discount * 0.9 * ~terminated, next_observation
                if done:
                    break
            assert batch.observation["observation"][row].equal(history[number][0]) and batch.next_observation[
                "observation"
            ][row].equal(last)
            assert np.allclose([batch.reward[row], batch.discount[row]], [total, discount], atol=1e-5)


@pytest.fixture
def two_envs():
    """Steps 4 to 13 are stored, at their number % 10. One env's episodes end at 6 and 12, and the other's at 11."""
    parts = Parts("algo=dqn env=toy_envs:Counter env.kwargs.length=99 env.num_envs=2 algo.buffer_size=100")
    replay = new_buffer(parts, 10)
    for steps, ends in ((4, [6]), (3, [11 - 8, 12 - 8])):
        rollout = parts.collect(steps)
        rollout.terminated.view(-1)[ends] = True
        replay.add(rollout)
    return replay.storage


def test_the_following_steps_stop_at_an_episodes_end_and_at_the_newest_step(two_envs):
    later, valid = following_steps(two_envs, torch.tensor([4, 5, 8, 9, 3]), 3)
    assert later.tolist() == [[6, 8, 0], [7, 9, 1], [0, 2, 4], [1, 3, 5], [5, 7, 9]]
    assert valid.tolist() == [[1, 0, 0], [1, 1, 1], [1, 1, 0], [1, 0, 0], [0, 0, 0]]


def test_an_episode_is_its_own_envs_steps_as_far_back_as_they_are_stored(two_envs):
    found = {number: episode_ending_at(two_envs, number).tolist() for number in (6, 11, 12, 13)}
    assert found == {6: [4, 6], 11: [5, 7, 9, 1], 12: [8, 0, 2], 13: [3]}
