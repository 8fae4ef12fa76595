"""Returns, against values worked out on paper and slow, obvious references."""

import math

import numpy as np
import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from rltrain.maths.returns import explained_variance, generalized_advantage, mass_beyond_atoms, project_onto_atoms


def test_advantages_do_not_cross_episodes_or_envs():
    done = tensor([[0, 0], [1, 0], [0, 0], [1, 0]]).bool()
    zeros = torch.zeros(4, 2)
    advantage = generalized_advantage(torch.ones(4, 2), zeros, zeros, done, done, 1.0, 1.0)
    assert advantage.T.tolist() == [[2, 1, 2, 1], [4, 3, 2, 1]]


@pytest.mark.parametrize("steps", [1, 2, 5, 16, 37])
def test_gae_equals_its_recursion(steps):
    reward, value, next_value = torch.randn(3, steps, 4)
    terminated, truncated = torch.rand(2, steps, 4) < 0.15
    expected = torch.zeros(steps + 1, 4)
    for t in reversed(range(steps)):
        for env in range(4):
            delta = reward[t, env] + (0 if terminated[t, env] else 0.9 * next_value[t, env]) - value[t, env]
            ended = terminated[t, env] or truncated[t, env]
            expected[t, env] = delta + (0 if ended else 0.9 * 0.8 * expected[t + 1, env])
    found = generalized_advantage(reward, value, next_value, terminated, terminated | truncated, 0.9, 0.8)
    assert_close(found, expected[:-1])


def test_projection_keeps_mass_that_lands_on_an_atom():
    atoms = tensor([0.0, 1.0, 2.0])
    projected = project_onto_atoms(tensor([[0.2, 0.3, 0.5]]), tensor([[1.0, 1.25, 7.0]]), atoms)
    assert_close(projected, tensor([[0.0, 0.2 + 0.3 * 0.75, 0.3 * 0.25 + 0.5]]))


def test_projection_equals_the_papers_loop():
    atoms, probabilities = torch.linspace(-5, 5, 11), torch.rand(30, 11).softmax(-1)
    positions = torch.randint(-3, 4, (30, 1)) + tensor([0.0, 0.9, 1.0]).repeat(10)[:, None] * atoms
    expected = torch.zeros(30, 11)
    for row, column in np.ndindex(30, 11):
        place = min(max(positions[row, column].item(), -5), 5) + 5
        share = place - math.floor(place)
        expected[row, math.floor(place)] += (1 - share) * probabilities[row, column]
        expected[row, math.ceil(place)] += share * probabilities[row, column]
    assert_close(project_onto_atoms(probabilities, positions, atoms), expected)


def test_the_mass_beyond_either_edge_does_not_count_rounding():
    atoms, probabilities = tensor([-100.0, 0, 100]), tensor([[0.2, 0.3, 0.5]] * 2)
    positions = tensor([[-100.15, 0, 100.15], [-100.05, 0, 100.05]])
    assert mass_beyond_atoms(probabilities, positions, atoms).tolist() == pytest.approx([0.7, 0])


def test_explained_variance_leaves_out_absent_agents_and_ignores_an_offset():
    target, weight = tensor([0.1, 0.3, 0.5, 9]), tensor([1.0, 1, 1, 0])
    assert explained_variance(tensor([0.7, 0.8, 0.9, 0]), target, weight).item() == pytest.approx(1 - 1 / 4)
    assert explained_variance(target, torch.ones(4), weight) == 0
