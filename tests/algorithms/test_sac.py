"""SAC."""

import math

import pytest
import torch
from by_hand import CONTINUOUS, batch_of, tabular
from harness import SMALL, Parts, rows, train
from torch import tensor


def test_the_soft_target_starts_from_the_given_alpha():
    sac = tabular(f"algo=sac {CONTINUOUS} algo.alpha=0.3")
    sac.target_critics.mlp.output.bias.data[:, 0] = tensor([4.0, 2])
    _, outputs = sac.critic_loss(batch_of([0.0], [1.0], [0.5]), torch.zeros(1, 1))
    assert outputs["error"].item() == pytest.approx(1 + 0.5 * (2 + 0.3 * 0.5 * math.log(2 * math.pi)))
    assert sac.act({"observation": torch.zeros(9, 1, 1)}, {}, None)[0].eq(0).all()


@pytest.mark.parametrize(("mask", "value"), [(None, 2 + 0.3 * math.log(2)), ([True, False], 1)])
def test_the_discrete_soft_target_is_an_expectation_over_allowed_actions(mask, value):
    sac = tabular("algo=sac algo.alpha=0.3")
    sac.target_critics.mlp.output.bias.data[:] = tensor([[1.0, 5], [2, 3]])
    _, outputs = sac.critic_loss(batch_of([0], [1.0], [0.5], mask=mask), torch.zeros(1, 1))
    assert outputs["error"].item() == pytest.approx(1 + 0.5 * value)


@pytest.mark.parametrize(("target", "rises"), [(5, True), (-5, False)])
def test_alpha_moves_the_entropy_toward_its_target(target, rises):
    parts = Parts(f"{SMALL['sac']} env=Pendulum algo.alpha=1 algo.target_entropy={target}")
    assert (parts.iterate(40)["train/alpha"] > 1) == rises


def test_init_from_leaves_a_fixed_alpha_alone():
    line = f"{SMALL['sac']} env=Pendulum total_steps=24 eval.max_steps=2"
    train(f"{line} run_dir=a")
    train(f"{line} init_from=a algo.learn_alpha=false algo.alpha=0.01 run_dir=b")
    assert rows("b")[-1]["train/alpha"] == pytest.approx(0.01)
