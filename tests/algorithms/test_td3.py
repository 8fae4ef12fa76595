"""TD3."""

import math

import pytest
import torch
from by_hand import CONTINUOUS, batch_of, tabular
from harness import Parts
from torch import tensor
from torch.testing import assert_close


def test_td3_takes_the_smaller_target_and_clips_its_smoothing():
    td3 = tabular(f"algo=td3 {CONTINUOUS}")
    td3.target_critics.mlp.output.bias.data[:, 0] = tensor([4.0, 2])
    td3.target_critics.mlp.output.weight.data[:, 0, 1] = 1  # Q′ grows with the action
    _, outputs = td3.critic_loss(batch_of([0.0, 0], [1.0, 1], [0.5, 0.5]), tensor([[1.0], [100]]))
    assert_close(outputs["error"], tensor([1 + 0.5 * 2.2, 1 + 0.5 * 2.5]))


def test_polyak_averaging_and_acting_with_the_online_actor():
    td3 = tabular(f"algo=td3 {CONTINUOUS} algo.tau=0.25")
    td3.actor.output.bias.data.fill_(1)
    with torch.no_grad():
        td3.update_targets()
    assert td3.target_actor.output.bias.item() == 0.25
    assert td3.act({"observation": torch.zeros(1, 1, 1)}, {}, None)[0].item() == pytest.approx(math.tanh(1))


def test_ou_noise_reverts_and_resets_with_its_own_envs_episode():
    parts = Parts(f"algo=ddpg env=toy_envs:Counter {CONTINUOUS} algo.noise=ou env.num_envs=2 env.backend=sync")
    parts.envs.copies[1].adapter.env.unwrapped.length = 9
    parts.collect(3)
    assert (parts.collector.state["ou_noise"].flatten() != 0).tolist() == [False, True]
    _, state = parts.algorithm.act(
        {"observation": torch.zeros(1, 1, 1)}, {"ou_noise": torch.ones(1, 1, 1)}, torch.ones(1, 1, 1)
    )
    assert state["ou_noise"].item() == pytest.approx(0.85 + 0.1)
