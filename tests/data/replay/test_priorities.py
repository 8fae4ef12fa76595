"""Prioritised sampling."""

import pytest
import torch
from buffers import CPU, new_buffer
from harness import Parts
from torch.testing import assert_close

from rltrain.data.replay.priorities import SumTree
from rltrain.runtime.randomness import Random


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
    replay = new_buffer(parts, 10, priority_alpha=0.5)
    replay.add(parts.collect(2))
    replay.update_priorities(torch.tensor([0, 1]), torch.tensor([1.0, -9.0]))
    indices, weight = replay.sample(1000, Random(0, CPU), beta=2.0)
    assert (indices == 1).sum().item() == pytest.approx(750, abs=1)
    assert_close(weight, torch.where(indices == 1, 1 / 9, 1.0))
    replay.add(parts.collect(1))
    assert replay.priorities.tree[2].item() == pytest.approx(3)
